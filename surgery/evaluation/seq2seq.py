"""The eval stage for an encoder-decoder, which is scored on the targets of pairs."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from surgery.checkpoint.source import Source
from surgery.common.progress import track
from surgery.data.corpus import name_of
from surgery.data.pairs import PairPacker, has_both_sides
from surgery.data.sampling import apportion
from surgery.data.sequences import Pairs
from surgery.errors import SurgeryError
from surgery.evaluation.evaluator import SAMPLE_TOKENS, Evaluator
from surgery.evaluation.speed import measure_speed
from surgery.inference.decoding import Advance, Seq2SeqDecoder, cache_bytes
from surgery.settings.base import flag_name

DEFAULT_PAIRS = 128


@dataclass(frozen=True)
class Seq2SeqEvaluator(Evaluator):
    """Its sequences are the targets, each after the decoder's start token."""

    pairs: list[Pairs]

    @classmethod
    def of(cls, source: Source, blank: Evaluator) -> "Seq2SeqEvaluator":
        settings, packer = blank.settings, PairPacker(blank.encoder, blank.seq_len, source.architecture)
        for key in ("recall_lengths", "contexts", "batch_sizes", "largest_batch", "fp8_cache"):
            if getattr(settings, key):
                raise SurgeryError(f"{source.name} does not continue text, so leave out {flag_name(key)}.")
        counts = apportion(settings.windows or DEFAULT_PAIRS, [corpus.weight for corpus in blank.corpora])
        encoded = (filter(has_both_sides, map(packer.encode, c.items(blank.omitted))) for c in blank.corpora)
        pairs = list(chain(*map(islice, encoded, counts)))
        if len(pairs) < (settings.windows or 1):
            raise SurgeryError(
                f"{name_of(blank.corpora)} has {len(pairs):,} pairs, and {settings.windows or 1:,} are "
                "needed. "
                "Give more, or lower --windows."
            )
        return cls(**vars(replace(blank, sequences=[pair.tokens[0] for pair in pairs])), pairs=pairs)

    def _states(self, model: Any, name: str) -> list[Tensor]:
        return [pair.to(model.device).states(model)[0].cpu() for pair in track(self.pairs, f"Running {name}")]

    def _cache(self, model: Any) -> dict[str, int]:
        token = self.pairs[0].tokens[:, :1]
        _, cache = Seq2SeqDecoder(model, token)(token, None)
        return {
            "cache_bytes_per_token": cache_bytes(cache.self_attention_cache),
            "cache_bytes_per_source_token": cache_bytes(cache.cross_attention_cache),
            "state_bytes": 0,
        }

    def _speed(self, model: Any, source: Source) -> dict[str, Any]:
        """With a whole sequence on each side. Prefill includes the encoder."""
        filled = partial(_filled, (self.settings.batch_size, self.seq_len))
        sources, targets = filled([p.source for p in self.pairs]), filled([p.tokens for p in self.pairs])
        return asdict(measure_speed(Seq2SeqDecoder(model, sources), targets, self.runtime))

    def _continue(self, model: Any, prompt: str, positions: int) -> str:
        source = self.encoder.tokenizer(
            prompt, return_tensors="pt", truncation=True, max_length=positions
        ).input_ids
        return self._write(Seq2SeqDecoder(model, source), self.pairs[0].tokens[:, :1], SAMPLE_TOKENS)

    def _write(self, step: Advance, tokens: Tensor, count: int) -> str:
        """Greedy, so that any difference between two samples is the models'."""
        cache, written = None, []
        for _ in range(count):
            logits, cache = step(tokens, cache)
            tokens = logits.argmax(dim=-1, keepdim=True)
            if tokens.item() == self.encoder.tokenizer.eos_token_id:
                break
            written.append(tokens.item())
        return str(self.encoder.tokenizer.decode(written))


def _filled(shape: tuple[int, int], rows: list[Tensor]) -> Tensor:
    tokens = torch.cat(rows, dim=1)[0]
    return tokens[torch.arange(shape[1]) % len(tokens)].expand(shape).contiguous()
