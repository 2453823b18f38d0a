"""Measure a model and its baseline. They are loaded one after the other, never together."""

import gc
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from surgery.checkpoint.loading import load_model
from surgery.checkpoint.source import Source
from surgery.common.progress import say, track
from surgery.common.runtime import Runtime, memory_advice
from surgery.data.corpus import Corpus, name_of
from surgery.data.encoding import Encoder
from surgery.data.rows import Omissions
from surgery.errors import SurgeryError
from surgery.evaluation.chat import ChatProbe
from surgery.evaluation.fp8 import round_cache
from surgery.evaluation.loads import LoadTimer
from surgery.evaluation.recall import Probes
from surgery.evaluation.tasks import Tasks
from surgery.inference.decoding import greedy, measure_cache, stop_tokens
from surgery.inference.head import Head
from surgery.inference.quality import FinalStates, Quality, score
from surgery.provenance import record as provenance
from surgery.results.evaluation import Evaluation, Measurements
from surgery.settings.measuring import EvalSettings

SAMPLE_TOKENS = 40
MANUAL = "the Python manual"
ADVICE = "Lower --seq-len or --batch-size, or use --dtype bfloat16 or another --device."


@dataclass(frozen=True)
class ModelOutputs:
    """What scoring needs from a model, held on the CPU so that the model can be freed."""

    states: FinalStates
    figures: dict[str, Any]  # of its Measurements
    replies: list[list[int]]  # the baseline's, which both models are scored on
    reply_states: list[Tensor]


@dataclass(frozen=True)
class Evaluator:
    """An evaluation's settings and texts, checked before any model is loaded."""

    settings: EvalSettings
    runtime: Runtime
    baseline: Source | None
    encoder: Encoder
    corpora: list[Corpus]
    omitted: Omissions
    seq_len: int
    sequences: list[Tensor]
    probes: list[Probes]
    chat_probe: ChatProbe | None
    tasks: Tasks | None

    def run(self, source: Source, baseline: ModelOutputs | None = None) -> Evaluation:
        """`baseline`, from `run_baseline`, saves running it again."""
        baseline = baseline or self.run_baseline()
        outputs = self._outputs(source, baseline, self.settings.fp8_cache)
        both = [outputs, baseline] if baseline else [outputs]
        quality = self._score(self.sequences, [each.states for each in both])
        theirs = repaid = reply_kl = None
        if baseline and quality.baseline_perplexity is not None:
            theirs = Measurements(perplexity=quality.baseline_perplexity, **baseline.figures)
            assert self.baseline is not None
            ours, other = (
                each.architecture.cache_size(self.runtime.dtype_name) for each in (source, self.baseline)
            )
            repaid = ours.scaled(
                1 / self.runtime.dtype.itemsize if self.settings.fp8_cache else 1
            ).break_even(other)
        if baseline and self.chat_probe:
            compared = [replace(each.states, hidden=each.reply_states) for each in both]
            reply_kl = self._score(self.chat_probe.sequences(baseline.replies), compared).kl
        result = Evaluation(
            model=Measurements(perplexity=quality.perplexity, **outputs.figures),
            baseline=theirs,
            kl=quality.kl,
            worst_window_kl=quality.worst_window_kl,
            top1_agreement=quality.top1_agreement,
            break_even_tokens=repaid,
            data=name_of(self.corpora) or MANUAL,
            seq_len=self.seq_len,
            windows=len(self.sequences),
            batch_size=self.settings.batch_size,
            prompt=self.settings.prompt,
            device=str(self.runtime.device),
            dtype=self.runtime.dtype_name,
            reply_kl=reply_kl,
            fp8_cache=self.settings.fp8_cache,
            task_limit=self.settings.task_limit,
            warnings=self.omitted.warnings(),
            machine=self.runtime.described(),
        )
        if self.settings.record and not self.settings.fp8_cache:
            try:
                provenance.add_evaluation(source, self.baseline, asdict(result))
            except (OSError, UnicodeError, SurgeryError) as error:  # the figures are still worth having
                say(f"Warning: the result was not added to the card of {source.name}: {error}")
        return result

    def run_baseline(self) -> ModelOutputs | None:
        return self._outputs(self.baseline, None, fp8_cache=False) if self.baseline else None

    @memory_advice(ADVICE)
    def _score(self, sequences: list[Tensor], compared: list[FinalStates]) -> Quality:
        return score(sequences, *(replace(each, head=each.head.to(self.runtime.device)) for each in compared))

    @torch.no_grad()
    @memory_advice(ADVICE)
    def _outputs(self, source: Source, baseline: ModelOutputs | None, fp8_cache: bool) -> ModelOutputs:
        gc.collect()  # the previous model holds reference cycles
        model, settings = load_model(source, self.runtime, spread=True), self.settings
        figures: dict[str, Any] = {"name": source.name, "parameters": model.num_parameters()}
        figures |= self._cache(model)
        if fp8_cache:  # not timed: its speed depends on an engine's kernels
            round_cache(model, source.architecture)
            figures["cache_bytes_per_token"] //= self.runtime.dtype.itemsize
        elif settings.speed:
            figures |= self._speed(model, source)
        head = Head.of(model, source.architecture).to("cpu")
        states = FinalStates(source.name, self._states(model, source.name), head)
        if self.probes:
            figures["recall"] = [probes.score(model) for probes in track(self.probes, "Probing recall")]
        if settings.prompt:
            figures["sample"] = self._continue(model, settings.prompt, source.architecture.positions)
        replies: list[list[int]] = []
        reply_states = []
        if self.chat_probe:
            say(f"Chatting with {source.name}...")
            figures["chat"], replies = self.chat_probe.run(model)
            replies = baseline.replies if baseline else replies
            reply_states = self.chat_probe.states(model, replies) if self.baseline else []
        if self.tasks:
            figures["tasks"] = self.tasks.score(model, self.encoder.tokenizer, settings.batch_size)
        return ModelOutputs(states, figures, replies, reply_states)

    def _states(self, model: Any, name: str) -> list[Tensor]:
        hidden: list[Tensor] = []
        for batch in track(torch.stack(self.sequences).split(self.settings.batch_size), f"Running {name}"):
            hidden += model.base_model(batch.to(model.device), use_cache=False).last_hidden_state.cpu()
        return hidden

    def _cache(self, model: Any) -> dict[str, int]:
        return dict(zip(("cache_bytes_per_token", "state_bytes"), measure_cache(model), strict=True))

    def _speed(self, model: Any, source: Source) -> dict[str, Any]:
        settings, own = self.settings, (self.seq_len, self.settings.batch_size)
        server = LoadTimer(model, source.architecture, self.runtime, self.sequences[0])
        contexts = settings.contexts or [self.seq_len]
        shapes = sorted({own, *product(contexts, settings.batch_sizes or [settings.batch_size])})
        loads = {shape: server.load(*shape) for shape in track(shapes, f"Timing {source.name}")}
        return {
            "prefill_tokens_per_second": loads[own].prefill_tokens_per_second,
            "decode_tokens_per_second": loads[own].decode_tokens_per_second,
            "loads": list(loads.values()),
            "largest_batch": server.largest_batch(shapes[-1][0]) if settings.largest_batch else None,
        }

    def _continue(self, model: Any, prompt: str, positions: int) -> str:
        count = min(SAMPLE_TOKENS, positions // 2)
        tokens = self.encoder.tokenizer(prompt, return_tensors="pt").input_ids[:, count - positions :]
        (written,) = greedy(
            model, tokens.tolist(), count, stops := stop_tokens(model, self.encoder.tokenizer)
        )
        return str(self.encoder.tokenizer.decode([token for token in written if token not in stops]))
