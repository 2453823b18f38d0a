"""The eval stage. The model and its baseline are loaded one after the other, never together."""

import gc
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from surgery.architecture import break_even
from surgery.checkpoint.loading import load_model, load_tokenizer, same_vocabulary
from surgery.checkpoint.source import Source
from surgery.data import Corpus, cut_windows
from surgery.errors import SurgeryError
from surgery.evaluation.quality import Readout, score
from surgery.evaluation.recall import Probes, Recall, make_probes
from surgery.evaluation.serving import advance, measure_cache, measure_speed
from surgery.progress import say, track
from surgery.runtime import Runtime, memory_advice
from surgery.settings import EvalSettings

DEFAULT_SEQ_LEN = 1024
DEFAULT_WINDOWS = 8
SAMPLE_TOKENS = 40


@dataclass(frozen=True)
class Measurements:
    name: str
    perplexity: float
    parameters: int
    cache_bytes_per_token: int
    state_bytes: int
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
    windows: Tensor
    probes: list[Probes]

    @classmethod
    def prepare(cls, source: Source, settings: EvalSettings) -> "Exam":
        runtime = Runtime.choose(settings.device, settings.dtype)
        baseline = Source.locate(settings.baseline) if settings.baseline else None
        sources = [source, baseline] if baseline else [source]
        length = min(each.architecture.window_length(settings.seq_len, DEFAULT_SEQ_LEN) for each in sources)
        tokenizer = load_tokenizer(source)
        if baseline and not same_vocabulary(source, baseline):
            raise SurgeryError(
                f"{source.name} and {baseline.name} have different vocabularies, so their predictions cannot "
                "be compared. Use the model that it was converted from as --baseline."
            )
        corpus = Corpus(settings.data, settings.text_field, default_split="test")
        tokens = corpus.tokens(tokenizer, length * (settings.windows or DEFAULT_WINDOWS))
        needed = length * (settings.windows or 1)
        if len(tokens) < needed:
            raise SurgeryError(
                f"{corpus.name} has {len(tokens):,} tokens, and {needed:,} are needed "
                f"({settings.windows or 1} x {length:,}). Give more text, or lower --windows or --seq-len."
            )
        for each in sources:
            each.architecture.window_length(max(settings.recall_lengths or [0]), length, "--recall-lengths")
        probes = make_probes(tokenizer, tokens, settings.recall_lengths, length) if settings.recall else []
        return cls(settings, runtime, baseline, tokenizer, corpus, cut_windows(tokens, length), probes)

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
        return Evaluation(
            model=Measurements(perplexity=quality.perplexity, **costs),
            baseline=baseline,
            kl=quality.kl,
            worst_window_kl=quality.worst_window_kl,
            top1_agreement=quality.top1_agreement,
            break_even_tokens=repaid,
            data=self.corpus.name,
            seq_len=self.windows.shape[1],
            windows=len(self.windows),
            batch_size=self.settings.batch_size,
            prompt=self.settings.prompt,
            device=str(self.runtime.device),
            dtype=self.runtime.dtype_name,
        )

    @torch.no_grad()
    def _run(self, source: Source) -> tuple[Readout, dict[str, Any]]:
        gc.collect()  # the previous model holds reference cycles
        model = load_model(source, self.runtime)
        hidden: list[Tensor] = []
        for batch in track(self.windows.split(self.settings.batch_size), f"Running {source.name}"):
            hidden += model.base_model(batch.to(model.device), use_cache=False).last_hidden_state.cpu()
        growth, state = measure_cache(model)
        costs: dict[str, Any] = {
            "name": source.name,
            "parameters": model.num_parameters(),
            "cache_bytes_per_token": growth,
            "state_bytes": state,
        }
        if self.probes:
            costs["recall"] = [probes.score(model) for probes in track(self.probes, "Probing recall")]
        if self.settings.speed:
            say(f"Timing {source.name}...")
            costs |= asdict(
                measure_speed(model, self.windows[:1].repeat(self.settings.batch_size, 1), self.runtime)
            )
        if self.settings.prompt:
            costs["sample"] = self._continue(model, self.settings.prompt, source.architecture.positions)
        return Readout(source.name, hidden, model.get_output_embeddings().weight), costs

    def _continue(self, model: Any, prompt: str, positions: int) -> str:
        """Greedy, so that any difference between two samples is the models'."""
        count = min(SAMPLE_TOKENS, positions // 2)
        tokens = self.tokenizer(prompt, return_tensors="pt").input_ids[:, count - positions :]
        cache, written = None, []
        for _ in range(count):
            logits, cache = advance(model, tokens, cache)
            tokens = logits.argmax(dim=-1, keepdim=True)
            if tokens.item() == self.tokenizer.eos_token_id:
                break
            written.append(tokens.item())
        return str(self.tokenizer.decode(written))
