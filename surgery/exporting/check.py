"""Check an export against the model that it came from. The export is loaded with transformers alone."""

import gc
import math
import statistics
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoTokenizer

from surgery.architecture.model import Architecture
from surgery.checkpoint.configs import count_parameters
from surgery.checkpoint.files import Checkpoint
from surgery.checkpoint.loading import load_checked, load_model, placement
from surgery.checkpoint.source import Source
from surgery.checkpoint.tokenizer import load_tokenizer
from surgery.checkpoint.trust import TRUSTED
from surgery.common.progress import say
from surgery.common.runtime import Runtime
from surgery.data.corpus import manual_tokens
from surgery.data.encoding import Encoder
from surgery.errors import SurgeryError
from surgery.inference.decoding import read_in_chunks
from surgery.results.export import Gap

CHECKED_TOKENS, COMPARED_TOKENS = 512, 128
# Tokenizers differ in how they split digits, spaces, contractions and other scripts.
AWKWARD_TEXT = "It's 1234567 km; I'LL  go.\n\n\tdef f(x):\n        return x  # naïve café, 東京, 🙂\n"
# An export may differ by this many times the KL that running in the saved dtype causes, or by the floor.
NOISE_MULTIPLE, KL_FLOOR = 5, 1e-5
KL_CEILING = 0.02  # in float32. Without it, a model that rounding ruins would pass any export


def checked_length(model: Architecture) -> int:
    """Well past any window, since an export that drops one agrees until then."""
    windows = [window for window in model.sliding_windows if window and window < model.positions]
    return min(model.positions, CHECKED_TOKENS + max(windows, default=0))


def compare(source: Source, exported: Path, saved: torch.dtype, runtime: Runtime) -> list[Gap]:
    """In float32, and in the saved dtype. Only one model is loaded at a time."""
    length = checked_length(source.architecture)
    tokens = manual_tokens(Encoder(_same_tokenizer(source, exported), source.vocabulary_size), length)[None]
    runtimes = [replace(runtime, dtype=dtype) for dtype in dict.fromkeys([torch.float32, saved])]
    pairs = []
    for each in runtimes:
        say(f"Comparing logits in {each.dtype_name}...")
        ours = logits_of(load_model(source, each, spread=True), tokens)
        pairs.append((ours, logits_of(_load_stock(exported, source, each), tokens)))
    noise = max(KL_FLOOR, NOISE_MULTIPLE * _kl(pairs[0][0], pairs[-1][0]))
    allowances = [min(noise, KL_CEILING), noise][: len(runtimes)]
    gaps = [
        Gap(each.dtype_name, (ours - stock).abs().max().item(), _kl(ours, stock), allowed)
        for each, (ours, stock), allowed in zip(runtimes, pairs, allowances, strict=True)
    ]
    for gap in gaps:
        if not gap.kl <= gap.allowed_kl:  # NaN fails too
            raise SurgeryError(
                f"In {gap.dtype}, the export differs from {source.name} by a KL of {gap.kl:.2g}, where "
                f"{gap.allowed_kl:.2g} is allowed. Nothing was written. Serve it with trust_remote_code=True."
            )
    return gaps


def _same_tokenizer(source: Source, exported: Path) -> Any:
    """transformers chooses a tokenizer's class by model_type too."""
    ours = load_tokenizer(source)
    stock = AutoTokenizer.from_pretrained(exported, trust_remote_code=TRUSTED.get())
    if _behaviour(ours) != _behaviour(stock):
        raise SurgeryError(
            f"transformers would read the export's tokenizer as {type(stock).__name__}, "
            "which gives other tokens. Nothing was written. Serve it with trust_remote_code=True."
        )
    return ours


def _behaviour(tokenizer: Any) -> tuple[Any, ...]:
    return tokenizer(AWKWARD_TEXT).input_ids, tokenizer.eos_token_id, tokenizer.chat_template


def _load_stock(folder: Path, source: Source, runtime: Runtime) -> Any:
    gc.collect()  # the previous model holds reference cycles
    device = placement(lambda: sum(count_parameters(source.architecture)), runtime)
    options = {"dtype": runtime.dtype, "device_map": device, "trust_remote_code": False}
    return load_checked(AutoModelForCausalLM, Checkpoint.locate(folder), **options)


@torch.no_grad()
def logits_of(model: Any, tokens: Tensor, most: int = COMPARED_TOKENS) -> Tensor:
    """At that many places from throughout, at most."""
    step = math.ceil(tokens.shape[1] / most)
    gc.collect()  # the previous model holds reference cycles
    with _ProductsInFloat32() if model.device.type == "cpu" else nullcontext():
        chunks = read_in_chunks(model, tokens, lambda places: (places % step == 0).nonzero()[:, 0])
        return torch.cat([logits[0].float().cpu() for logits in chunks])


class _ProductsInFloat32(TorchFunctionMode):
    """Computes what 16-bit hardware would. Native 16-bit products are very slow on a CPU without it."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func not in (F.linear, torch.addmm) or kwargs:
            return func(*args, **kwargs or {})
        return func(*(each if each is None else each.float() for each in args)).to(args[0].dtype)


def _kl(reference: Tensor, other: Tensor) -> float:
    rows = (torch.stack(pair).double().log_softmax(dim=-1) for pair in zip(reference, other, strict=True))
    return statistics.fmean((ours.exp() * (ours - theirs)).sum().item() for ours, theirs in rows)
