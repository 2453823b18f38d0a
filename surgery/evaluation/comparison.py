"""The eval stage. The model and its baseline are loaded one after the other, never together."""

import gc
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from surgery import provenance
from surgery.architecture import break_even
from surgery.checkpoint.loading import load_model
from surgery.checkpoint.source import Source
from surgery.data import Corpus
from surgery.errors import SurgeryError
from surgery.evaluation.quality import Readout, score
from surgery.evaluation.recall import Probes, Recall
from surgery.evaluation.serving import Step, advance, measure_cache, measure_speed
from surgery.head import Head
from surgery.progress import say, track
from surgery.runtime import Runtime, memory_advice
from surgery.settings import EvalSettings

SAMPLE_TOKENS = 40


@dataclass(frozen=True)
class Measurements:
    name: str
    perplexity: float
    parameters: int
    cache_bytes_per_token: int
    state_bytes: int
    cache_bytes_per_source_token: int | None = None  # of an encoder-decoder
    prefill_tokens_per_second: float | None = None
    decode_tokens_per_second: float | None = None
    sample: str | None = None
    recall: list[Recall] | None = None


@dataclass(frozen=True)
class Evaluation:
    model: Measurements
    baseline: Measurements | None
    kl: float | None
    worst_window_kl: float | None
    top1_agreement: float | None
    break_even_tokens: int | None  # the context past which the model's larger state saves memory
    data: str
    seq_len: int
    windows: int
    batch_size: int
    prompt: str | None
    device: str
    dtype: str


@dataclass(frozen=True)
class Exam:
    """Everything that can be settled, or refused, before a model is loaded."""

    settings: EvalSettings
    runtime: Runtime
    baseline: Source | None
    tokenizer: PreTrainedTokenizerBase
    corpus: Corpus
    seq_len: int
    windows: list[Tensor]
    probes: list[Probes]

    def sit(self, source: Source) -> Evaluation:
        with memory_advice("Lower --seq-len or --batch-size, or use --dtype bfloat16 or another --device."):
            readout, costs = self._run(source)
            baseline_readout, baseline_costs = self._run(self.baseline) if self.baseline else (None, {})
            quality = score(self.windows, readout, baseline_readout)
        baseline = repaid = None
        if quality.baseline_perplexity is not None:
            baseline = Measurements(perplexity=quality.baseline_perplexity, **baseline_costs)
            sizes = "cache_bytes_per_token", "state_bytes"
            repaid = break_even(*(each[size] for each in (costs, baseline_costs) for size in sizes))
        result = Evaluation(
            model=Measurements(perplexity=quality.perplexity, **costs),
            baseline=baseline,
            kl=quality.kl,
            worst_window_kl=quality.worst_window_kl,
            top1_agreement=quality.top1_agreement,
            break_even_tokens=repaid,
            data=self.corpus.name,
            seq_len=self.seq_len,
            windows=len(self.windows),
            batch_size=self.settings.batch_size,
            prompt=self.settings.prompt,
            device=str(self.runtime.device),
            dtype=self.runtime.dtype_name,
        )
        if self.settings.record:
            try:
                provenance.add_evaluation(source, self.baseline, asdict(result))
            except (OSError, UnicodeError, SurgeryError) as error:  # the figures are still worth having
                say(f"Warning: the result was not added to the card of {source.name}: {error}")
        return result

    @torch.no_grad()
    def _run(self, source: Source) -> tuple[Readout, dict[str, Any]]:
        gc.collect()  # the previous model holds reference cycles
        model = load_model(source, self.runtime)
        readout = Readout(source.name, self._states(model, source.name), Head.of(model, source.architecture))
        costs: dict[str, Any] = {
            "name": source.name,
            "parameters": model.num_parameters(),
            **self._cache(model),
        }
        if self.probes:
            costs["recall"] = [probes.score(model) for probes in track(self.probes, "Probing recall")]
        if self.settings.speed:
            say(f"Timing {source.name}...")
            costs |= self._speed(model)
        if self.settings.prompt:
            costs["sample"] = self._continue(model, self.settings.prompt, source.architecture.positions)
        return readout, costs

    def _states(self, model: Any, name: str) -> list[Tensor]:
        hidden: list[Tensor] = []
        for batch in track(torch.stack(self.windows).split(self.settings.batch_size), f"Running {name}"):
            hidden += model.base_model(batch.to(model.device), use_cache=False).last_hidden_state.cpu()
        return hidden

    def _cache(self, model: Any) -> dict[str, int]:
        return dict(zip(("cache_bytes_per_token", "state_bytes"), measure_cache(model), strict=True))

    def _speed(self, model: Any) -> dict[str, float]:
        tokens = self.windows[0].repeat(self.settings.batch_size, 1)
        return asdict(measure_speed(partial(advance, model), tokens, self.runtime))

    def _continue(self, model: Any, prompt: str, positions: int) -> str:
        count = min(SAMPLE_TOKENS, positions // 2)
        tokens = self.tokenizer(prompt, return_tensors="pt").input_ids[:, count - positions :]
        return self._write(partial(advance, model), tokens, count)

    def _write(self, step: Step, tokens: Tensor, count: int) -> str:
        """Greedy, so that any difference between two samples is the models'."""
        cache, written = None, []
        for _ in range(count):
            logits, cache = step(tokens, cache)
            tokens = logits.argmax(dim=-1, keepdim=True)
            if tokens.item() == self.tokenizer.eos_token_id:
                break
            written.append(tokens.item())
        return str(self.tokenizer.decode(written))
