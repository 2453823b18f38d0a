"""Choose the sequences that a conversion reads: from the user's text, and from the default text."""

import math
import random
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from surgery.checkpoint.configs import count_parameters
from surgery.checkpoint.source import Source
from surgery.common.runtime import Runtime
from surgery.data.corpus import Corpus, name_of
from surgery.data.encoding import Encoder, digest
from surgery.data.marked import DATA, Marked, Positions
from surgery.data.rows import Omissions
from surgery.data.sampling import apportion
from surgery.data.sequences import interleaved_order
from surgery.data.shipped import SHIPPED
from surgery.errors import SurgeryError
from surgery.settings.convert import DEFAULT_TEXT_SHARE, ConvertSettings
from surgery.text.batches import Batch, CalibrationText, held_out_count
from surgery.text.default import default_text, interleaved, sampled_text
from surgery.text.generated import generate_sequences
from surgery.text.searched import searched_text
from surgery.text.sources import encoder_of
from surgery.text.spec import DEFAULT_LENGTH, FEWEST_WITH_DOCUMENTS, SearchSpec, TextSpec

# Sequences are drawn from this many times the text that is needed, so that they span more documents.
POOL_FACTOR = 8
# With no --tokens, a short text is used whole, down to this many tokens for each hidden dimension.
FEWEST_TOKENS_PER_DIMENSION = 8
UNSEEN_SHARE, UNSEEN_SEED = 1 / 2, 2**30  # of the tokens, and what sets its seed apart
GENERATED_TEXT = "text that the source wrote"
SUMMARY_BATCHES = 4


class FitText:
    """Each part is read or generated when it is first asked for."""

    def __init__(self, source: Source, settings: ConvertSettings, runtime: Runtime) -> None:
        self._source, self._settings, self._runtime = source, settings, runtime
        self.spec, self.omitted = TextSpec.for_fit(source.architecture, settings), Omissions()
        self.default_spec = self._default_spec()

    @property
    def name(self) -> str:
        if self._settings.data:
            return name_of(self._corpora)
        return GENERATED_TEXT if self.sampled_spec else SHIPPED

    @property
    def sampled_spec(self) -> TextSpec | None:
        """Of what the source writes for the fit."""
        if self.default_spec:
            return self.default_spec.samples if self.default_spec.generates else None
        return None if self._settings.data else self.spec

    @property
    def unseen_spec(self) -> TextSpec | None:
        """Of what it writes to distil on. Refits leave little to learn from on their own text."""
        spec = self.default_spec
        if spec is None or self._settings.data or not (self._settings.tune and spec.generates):
            return None
        return replace(spec, tokens=int(UNSEEN_SHARE * spec.tokens), seed=spec.seed ^ UNSEEN_SEED)

    @property
    def data_digest(self) -> str | None:
        """Of the tokens that are drawn from --data, which refuses a bad text."""
        return digest(self._drawn)[:16] if self._settings.data else None

    @cached_property
    def whole(self) -> CalibrationText:
        source, encoder, seed = self._source, self._encoder, self.spec.seed
        if self._settings.only_summarises:
            return self.searched
        if self._settings.data:
            text = CalibrationText.arrange(self.name, self._drawn, encoder, seed)
            return self._mixed(text, self.default_spec) if self.default_spec else text
        if self.default_spec:
            fitted, held_out = default_text(source, encoder, self.default_spec, self._runtime)
            return CalibrationText.of(self.name, fitted, held_out, encoder, seed)
        samples = generate_sequences(source, encoder, self.spec, self._runtime)
        return CalibrationText.arrange(self.name, samples, encoder, seed)

    @property
    def calibrated(self) -> CalibrationText:
        """Where the source's weights stay, a few sequences are enough to fit the windows' summaries."""
        if self._settings.changes_weights or self._settings.only_summarises:
            return self.whole
        kept = self.whole.indices("fit")[:SUMMARY_BATCHES] + self.whole.indices("held_out")
        return replace(self.whole, batches=[self.whole.batches[index] for index in kept])

    @cached_property
    def unseen(self) -> CalibrationText | None:
        if self.unseen_spec is None:
            return None
        sequences = sampled_text(self._source, self._encoder, self.unseen_spec, self._runtime)
        return CalibrationText(GENERATED_TEXT, [Batch.of(each, "fit") for each in sequences])

    def generate(self) -> None:
        """All that has not been yet."""
        _ = self.whole, self.unseen

    @cached_property
    def searched(self) -> CalibrationText:
        spec = SearchSpec.of(self._source.architecture, self._settings)
        data = self._drawn.flatten() if self._settings.data else None
        batches = searched_text(
            self._source, self._encoder, spec, data, self._runtime, self.has_room_to_write
        )
        return CalibrationText(self.name, batches)

    @cached_property
    def has_room_to_write(self) -> bool:
        weights = sum(count_parameters(self._source.architecture)) * self._runtime.dtype.itemsize
        return 2 * weights < self._runtime.total_memory()

    def pools(self, sequences: int) -> Iterator[tuple[float, Tensor]]:
        """Each text's share of --data, and its tokens for that share of so many sequences."""
        for corpus in self._corpora:
            share = corpus.weight / sum(each.weight for each in self._corpora)
            count = math.ceil(share * sequences)
            yield share, corpus.sample(self._encoder, self.omitted, self.spec.seed, count, self.spec.length)

    @cached_property
    def _encoder(self) -> Encoder:
        return encoder_of(self._source)

    @cached_property
    def _corpora(self) -> list[Corpus]:
        return Corpus.all_of(self._settings, self._encoder)

    def _default_spec(self) -> TextSpec | None:
        """Of the default text, or with --data of its share of the whole. None if there is no room for it."""
        model, settings = self._source.architecture, self._settings
        tokens, length = self.spec.tokens, settings.seq_len or min(DEFAULT_LENGTH, self.spec.length)
        generates = settings.changes_weights
        if settings.data:
            tokens = int(
                tokens * (DEFAULT_TEXT_SHARE if settings.default_text is None else settings.default_text)
            )
            length = min(length, DEFAULT_LENGTH, tokens // FEWEST_WITH_DOCUMENTS)
            generates = generates and self.has_room_to_write  # one layer at a time must stay enough
        spec = replace(self.spec, tokens=tokens, length=length, generates=generates)
        if not spec.has_documents:
            return None
        # A window counts tokens and not positions, so it would see across a gap. That does less harm than
        # fitting a plan's other layers on distances that stop short of the context.
        needs_gaps = settings.layers and spec.long_length + length <= spec.context
        has_windows = any(model.sliding_windows) or (settings.may_add_windows and not needs_gaps)
        return replace(spec, skips=model.family.rotary and not has_windows)

    def _mixed(self, data: CalibrationText, spec: TextSpec) -> CalibrationText:
        """The default text takes the place of some of the data. Every third sequence left skips ahead."""
        default, default_held_out = default_text(self._source, self._encoder, spec, self._runtime)
        fitted, held_out = (
            [Marked.of(row, DATA) for row in data.sequences(role)] for role in ("fit", "held_out")
        )
        if data.tokens >= self.spec.tokens:  # a short text is used whole
            fitted = fitted[: max(1, len(fitted) - spec.tokens // data.seq_len)]
        draw = random.Random(spec.seed)
        for place in range(2, len(fitted), 3) if spec.skips else ():
            gaps = Positions.skipping(
                data.seq_len, [draw.randrange(2, data.seq_len)], spec.context, draw
            ).gaps
            fitted[place] = replace(fitted[place], gaps=gaps)
        fitted = interleaved([fitted, default])
        return CalibrationText.of(data.name, fitted, held_out + default_held_out, self._encoder, spec.seed)

    @cached_property
    def _drawn(self) -> Tensor:
        """[count, length]. Each text gives its share, and those to hold out come last."""
        model, settings, spec = self._source.architecture, self._settings, self.spec
        fewest = max(FEWEST_TOKENS_PER_DIMENSION * model.hidden, 2 * (settings.seq_len or 0))
        needed = settings.tokens or min(spec.tokens, fewest)
        pools = list(self.pools(POOL_FACTOR * spec.count))
        for corpus, (share, pool) in zip(self._corpora, pools, strict=True):
            if len(pool) < share * needed:
                raise SurgeryError(
                    f"{corpus.data} has {len(pool):,} tokens, and {math.ceil(share * needed):,} are needed. "
                    "Give more text, lower --tokens, or leave out --data so that the model generates its own."
                )
        if (available := min(int(len(pool) / share) for share, pool in pools)) < spec.tokens:
            spec = TextSpec.for_fit(model, settings.override(tokens=available))

        generator, held = torch.Generator().manual_seed(spec.seed), held_out_count(spec.count)
        weights, fitted, held_out = [corpus.weight for corpus in self._corpora], [], []
        counts = apportion(spec.count - held, weights), apportion(held, weights)
        for corpus, (_, pool), to_fit, to_hold in zip(self._corpora, pools, *counts, strict=True):
            if not to_fit + to_hold:
                what = "Sources whose share is less than one sequence were left out"
                self.omitted.add(what, partial(str, corpus.data))
            # Held-out sequences come from the end, so that they share few documents with the rest.
            sequences = self._encoder.cut(pool, spec.length)
            first, last = sequences.tensor_split([len(sequences) * to_fit // max(1, to_fit + to_hold)])
            fitted.append(first[torch.randperm(len(first), generator=generator)[:to_fit]])
            held_out.append(last[torch.randperm(len(last), generator=generator)[:to_hold]])
        # Interleaved, since statistics and tuning read only the first few.
        drawn = torch.cat([torch.cat(fitted)[interleaved_order(map(len, fitted))], *held_out])
        return self._encoder.with_bos(drawn)
