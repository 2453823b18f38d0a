"""The eval stage for an encoder-decoder, which is scored on the targets of pairs."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from surgery.architecture.cache_size import CacheSize
from surgery.architecture.cache_types import CacheType
from surgery.common.progress import track
from surgery.data.corpus import name_of
from surgery.data.encoding import digest
from surgery.data.pairs import PairPacker, has_both_sides
from surgery.data.sampling import apportion
from surgery.data.sequences import Pairs
from surgery.errors import SurgeryError
from surgery.evaluation.evaluator import SAMPLE_TOKENS, Evaluator
from surgery.evaluation.spans import Scored
from surgery.evaluation.speed import measure_speed
from surgery.evaluation.subject import Subject
from surgery.inference.decoding import Seq2SeqDecoder, cache_bytes
from surgery.settings.base import flag_name

DEFAULT_PAIRS = 128
CONTINUING_KEYS = "recall_lengths", "contexts", "batch_sizes", "largest_batch", "cache_dtype", "min_recall"


@dataclass(frozen=True)
class Seq2SeqEvaluator(Evaluator):
    """Its sequences are the targets, each after the decoder's start token."""

    pairs: list[Pairs]

    @classmethod
    def of(cls, source: Subject, blank: Evaluator) -> "Seq2SeqEvaluator":
        assert source.architecture is not None
        settings, packer = blank.settings, PairPacker(blank.encoder, blank.seq_len, source.architecture)
        for key in CONTINUING_KEYS:
            if getattr(settings, key):
                raise SurgeryError(f"{source.name} does not continue text, so leave out {flag_name(key)}.")
        counts = apportion(settings.windows or DEFAULT_PAIRS, [corpus.weight for corpus in blank.corpora])
        encoded = (filter(has_both_sides, map(packer.encode, c.items(blank.omitted))) for c in blank.corpora)
        pairs = list(chain(*map(islice, encoded, counts)))
        if len(pairs) < (settings.windows or 1):
            raise SurgeryError(
                f"{name_of(blank.corpora)} has {len(pairs):,} pairs, and {settings.windows or 1:,} are "
                "needed. Give more, or lower --windows."
            )
        texts = [Scored.text("the targets", pair.tokens[0]) for pair in pairs]
        return cls(**vars(replace(blank, texts=texts, context=blank.seq_len)), pairs=pairs)

    @property
    def rival_caches(self) -> list[CacheType]:
        return []

    def inputs_digest(self, sequences: list[Scored]) -> Any:
        return [(digest(pair.source), digest(pair.tokens)) for pair in self.pairs]

    def _states(self, model: Any, sequences: list[Scored], name: str) -> list[Tensor]:
        return [
            pair.to(model.device).states(model)[0, :-1].cpu() for pair in track(self.pairs, f"Running {name}")
        ]

    def _cache_size(self, model: Any) -> CacheSize:
        """As two layers: for the target, and for a source of the same length."""
        token = self.pairs[0].tokens[:, :1]
        _, cache = Seq2SeqDecoder(model, token)(token, None)
        parts = cache.self_attention_cache, cache.cross_attention_cache
        return CacheSize([(cache_bytes(each), None) for each in parts], 0)

    def _cache_figures(self, size: CacheSize) -> dict[str, int]:
        target, source = (int(growth) for growth, _ in size.layers)
        return super()._cache_figures(size) | {
            "cache_bytes_per_token": target,
            "cache_bytes_per_source_token": source,
        }

    def _speed(self, model: Any, size: CacheSize) -> dict[str, Any]:
        """With a whole sequence on each side. Prefill includes the encoder."""
        filled = partial(_filled, (self.settings.batch_size, self.seq_len))
        sources, targets = filled([p.source for p in self.pairs]), filled([p.tokens for p in self.pairs])
        return measure_speed(Seq2SeqDecoder(model, sources), targets, self.runtime)

    def _continue(self, model: Any, prompt: str, positions: int) -> str:
        """Greedy, whatever the model's own settings, so that two samples differ only by their models."""
        tokenizer, start = self.encoder.tokenizer, int(self.pairs[0].tokens[0, 0])
        source = tokenizer(prompt, return_tensors="pt", truncation=True, max_length=positions).input_ids
        stop = tokenizer.eos_token_id
        model.generation_config = GenerationConfig(decoder_start_token_id=start, eos_token_id=stop)
        written = model.generate(source.to(model.device), max_new_tokens=SAMPLE_TOKENS)[0, 1:]
        return str(tokenizer.decode(written[written != stop]))


def _filled(shape: tuple[int, int], rows: list[Tensor]) -> Tensor:
    tokens = torch.cat(rows, dim=1)[0]
    return tokens[torch.arange(shape[1]) % len(tokens)].expand(shape).contiguous()
