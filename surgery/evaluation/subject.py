"""A model under evaluation: one of a supported family, or any other causal model that transformers loads."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import transformers
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from surgery.architecture.cache_size import SERVED_IN, CacheSize
from surgery.architecture.model import Architecture, fit_length, scaled_positions
from surgery.architecture.supported import NOT_GENERATIVE, obstacle_to_converting, unquantised
from surgery.checkpoint.files import Checkpoint
from surgery.checkpoint.loading import load_checked, load_model, placement
from surgery.checkpoint.source import Source
from surgery.checkpoint.tokenizer import any_config
from surgery.common.runtime import Runtime
from surgery.engines.registry import ENGINES
from surgery.errors import SurgeryError, first_line
from surgery.inference.costs import ModelSize
from surgery.inference.decoding import read_in_chunks
from surgery.inference.head import Head
from surgery.inference.model_heads import head_of
from surgery.modeling.family import BUNDLED_PREFIX

UNLIMITED = 2**30  # the positions of a model that states none
USUAL_HEAD_DIM = 128
ATTENTION_CLASS = re.compile(r"(?!.*Linear).*(Attention|MLA)")  # in a family that has no row


@dataclass(frozen=True)
class Subject:
    files: Checkpoint  # a Source, if its family is supported

    @classmethod
    def of(cls, files: Checkpoint) -> "Subject":
        """One of ours that was quantised still loads from this package's code."""
        if not obstacle_to_converting(files.name, files.config):
            return cls(Source.of(files))
        if not str(files.config.get("model_type")).startswith(BUNDLED_PREFIX):
            return cls(files)
        return cls(replace(Source.of(replace(files, config=unquantised(files.config))), config=files.config))

    @property
    def name(self) -> str:
        return self.files.name

    @property
    def architecture(self) -> Architecture | None:
        return self.files.architecture if isinstance(self.files, Source) else None

    @property
    def encoder_decoder(self) -> bool:
        return bool(self.architecture and self.architecture.family.encoder_decoder)

    @property
    def positions(self) -> int:
        if self.architecture:
            return self.architecture.positions
        return scaled_positions(
            self.text_config.to_dict(), self._setting("max_position_embeddings") or UNLIMITED
        )

    @property
    def vocabulary_size(self) -> int:
        return self.files.vocabulary_size if isinstance(self.files, Source) else self._setting("vocab_size")

    @property
    def head_dim(self) -> int:
        if self.architecture:
            return self.architecture.head_dim
        return self._setting("head_dim") or USUAL_HEAD_DIM

    @property
    def windows(self) -> list[int]:
        stated = self.architecture.sliding_windows if self.architecture else [self._setting("sliding_window")]
        return list(filter(None, stated))

    @cached_property
    def text_config(self) -> Any:
        return self._config.get_text_config(decoder=True)

    @property
    def is_causal(self) -> bool:
        """Of another family. A config that transformers cannot read is still refused."""
        assert self._config is not None
        with suppress(SurgeryError):
            return bool(self._loader)
        return False

    def fit_length(self, requested: int | None, default: int, flag: str) -> int:
        return fit_length(self.name, self.positions, requested, default, flag)

    def size(self) -> ModelSize:
        """From the config alone."""
        if self.architecture:
            return ModelSize.of(self.architecture)
        with torch.device("meta"):
            count = self._loader.from_config(self._config, **self._trust).num_parameters()
        return ModelSize(count, count, 0, self.text_config.num_hidden_layers * self.text_config.hidden_size)

    def load(self, runtime: Runtime) -> PreTrainedModel:
        try:
            if isinstance(self.files, Source):
                return load_model(self.files, runtime, spread=True)
            self.files.weight_files()
            where = {"dtype": runtime.dtype, "device_map": placement(lambda: self.size().parameters, runtime)}
            return load_checked(self._loader, self.files, config=self._config, **where, **self._trust)
        except (ImportError, ValueError, OSError) as error:  # as from a quantised model without its library
            raise SurgeryError(f"transformers cannot load {self.name}: {first_line(error)}") from error

    def caching_modules(self, model: Any) -> list[nn.Module]:
        """The attention modules that cache keys and values, and not a fixed state."""
        if known := self.architecture:
            layers = (layer for layer, shape in enumerate(known.shapes) if shape.cached_numbers)
            return [model.get_submodule(known.attention_prefix(layer).rstrip(".")) for layer in layers]
        indexed = (module for module in model.modules() if hasattr(module, "layer_idx"))
        return [module for module in indexed if ATTENTION_CLASS.fullmatch(type(module).__name__)]

    def served_size(
        self, measured: CacheSize, runtime: Runtime, engine: str | None, context: int
    ) -> CacheSize:
        """In 16 bits. `measured` is in the runtime's dtype. An engine's is right only at the context."""
        if self.architecture and engine and not self.encoder_decoder:
            state, whole = (
                ENGINES[engine].cache_bytes(self.architecture.shapes, context, share) for share in (0, 1)
            )
            return CacheSize([((whole - state) / context, None)], state)
        if self.architecture:
            return self.architecture.cache_size(SERVED_IN)
        return measured.scaled(2 / runtime.dtype.itemsize)

    @torch.no_grad()
    def head(self, model: Any) -> Head:
        """Another family's scale is found from its logits, since each has its own key for it."""
        if self.architecture:
            return head_of(model, self.architecture)
        tokens, module = torch.arange(1, 3, device=model.device)[None], model.get_output_embeddings()
        hidden, logits = head_inputs(model, tokens)[0], model(tokens, use_cache=False).logits[0].double()
        with align_module_device(module):
            head = Head(module.weight, module.bias, cap=self._setting("final_logit_softcapping"))
        plain = replace(head, cap=None).logits(hidden).to(logits)
        uncapped = (logits / head.cap).clamp(-0.999, 0.999).atanh() * head.cap if head.cap else logits
        head = replace(head, scale=float(f"{(uncapped / plain).nanmedian():.3g}"))
        if not (head.logits(hidden).to(logits) - logits).norm() <= 0.02 * logits.norm():
            raise SurgeryError(
                f"{self.name} changes its logits by more than a scale and a cap, so it cannot be scored."
            )
        return head

    @cached_property
    def _config(self) -> Any:
        return any_config(self.files)

    @property
    def _trust(self) -> dict[str, bool]:
        return {"trust_remote_code": self.files.config.get("model_type") not in transformers.CONFIG_MAPPING}

    @cached_property
    def _loader(self) -> Any:
        config, named = self._config, str(self.files.config.get("architectures"))
        if not config.is_encoder_decoder and not NOT_GENERATIVE.search(named):
            if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
                return transformers.AutoModelForImageTextToText
            if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or self._trust["trust_remote_code"]:
                return AutoModelForCausalLM
        raise SurgeryError(f"{self.name} is not a causal language model, so it has no cache to evaluate.")

    def _setting(self, key: str) -> Any:
        assert self._loader  # refuses what is no language model
        return getattr(self.text_config, key, None)


def head_inputs(model: Any, tokens: Tensor) -> Tensor:
    """[batch, tokens, hidden]. Hardly any logits are computed."""
    seen = []

    def capture(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        seen.append(inputs[0])
        return inputs[0][:, -1:]

    with model.get_output_embeddings().register_forward_pre_hook(capture):
        list(read_in_chunks(model, tokens))
    return torch.cat(seen, dim=1)
