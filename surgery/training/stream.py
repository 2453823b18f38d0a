"""Shuffled training sequences, one chunk in memory at a time, resumable from a saved position."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import torch

from surgery.data.rows import Item, Omissions
from surgery.data.sequences import Sequences
from surgery.provenance.unfinished import KEEP_IT, UnusableWork
from surgery.settings.fields import MIXTURE_SEPARATOR

HELD_OUT_SHARE = 1 / 16  # of the first chunk, at most


@dataclass(frozen=True)
class Chunk:
    digest: str  # of all the text up to this chunk's end
    sequences: Callable[[], Sequences]  # a call, so that resuming can skip a chunk without tokenising it
    last: bool = False


@dataclass(frozen=True)
class Position:
    digest: str
    epoch: int = 0
    chunk: int = 0
    offset: int = 0
    taken: int = 0
    corpus_windows: int | None = None  # once its end has been seen


def read_chunks(
    items: Iterable[Item], pack: Callable[[list[Item]], Sequences], characters: int
) -> Iterator[Chunk]:
    digest, size = hashlib.sha256(), 0
    chunk: list[Item] = []
    for item in items:
        if size >= characters:
            yield Chunk(digest.hexdigest()[:16], partial(pack, chunk))
            chunk, size = [], 0
        chunk.append(item)
        digest.update((content := item.content).encode())
        size += len(content)
    yield Chunk(digest.hexdigest()[:16], partial(pack, chunk), last=True)


class SequenceStream:
    """The end of the first chunk is held out, in every epoch."""

    def __init__(
        self, name: str, chunks: Callable[[], Iterator[Chunk]], most_held_out: int, seed: int
    ) -> None:
        self.name, self._read, self._seed = name, chunks, seed
        self._chunks = chunks()
        self._chunk = next(self._chunks)
        self.opening_digest = self._chunk.digest
        self._sequences = self._chunk.sequences()
        self._held = min(most_held_out, max(1, int(HELD_OUT_SHARE * len(self._sequences))))
        self.held_out = self._sequences[torch.arange(len(self._sequences))[-self._held :]]
        self._sequences = self._sequences[: -self._held]
        known = len(self._sequences) if self._chunk.last else None
        self.position = Position(self._chunk.digest, corpus_windows=known)

    def take(self, count: int) -> Sequences:
        parts = []
        while count:
            if self.position.offset == len(self._sequences):
                self._next_chunk()
            here = self.position
            order = torch.randperm(len(self._sequences), generator=self._generator())
            parts.append(self._sequences[order[here.offset : here.offset + count]])
            count -= (taken := len(parts[-1]))
            self.position = replace(here, offset=here.offset + taken, taken=here.taken + taken)
        return Sequences.join(parts)

    def seek(self, position: Position) -> None:
        """From a fresh stream."""
        if position.chunk:
            chunk = next(islice(self._chunks, position.chunk - 1, None), None)
            if chunk is None or chunk.digest != position.digest:
                raise UnusableWork(f"{self.name} is not the text that the unfinished run read. {KEEP_IT}")
            self._chunk, self._sequences = chunk, chunk.sequences()
        self.position = position

    def _next_chunk(self) -> None:
        here = self.position
        if not self._chunk.last:
            self._chunk = next(self._chunks)
            self._sequences = self._chunk.sequences()
            here = replace(here, chunk=here.chunk + 1)
        else:
            if here.chunk:
                self._chunks = self._read()
                self._chunk = next(self._chunks)
                self._sequences = self._chunk.sequences()[: -self._held]
            here = replace(
                here, epoch=here.epoch + 1, chunk=0, corpus_windows=here.corpus_windows or here.taken
            )
        self.position = replace(here, offset=0, digest=self._chunk.digest)

    def _generator(self) -> torch.Generator:
        key = f"{self._seed} {self.position.epoch} {self.position.chunk}".encode()
        return torch.Generator().manual_seed(int.from_bytes(hashlib.sha256(key).digest()[:4]))


class Mixture:
    """Takes each sequence from the stream that is furthest behind its share."""

    def __init__(self, streams: list[SequenceStream], weights: list[float], omitted: Omissions) -> None:
        self._streams, self.omitted = streams, omitted
        self._shares = [weight / sum(weights) for weight in weights]
        self.name = MIXTURE_SEPARATOR.join(stream.name for stream in streams)
        self.held_out = Sequences.join([stream.held_out for stream in streams])
        self.opening_digest = " ".join(stream.opening_digest for stream in streams)

    @property
    def positions(self) -> list[Position]:
        return [stream.position for stream in self._streams]

    @property
    def digest(self) -> str:
        return " ".join(position.digest for position in self.positions)

    def take(self, count: int) -> Sequences:
        taken, counts = [position.taken for position in self.positions], [0] * len(self._streams)
        for _ in range(count):
            behind = min(range(len(taken)), key=lambda n: (taken[n] + counts[n] + 0.5) / self._shares[n])
            counts[behind] += 1
        return Sequences.join([stream.take(n) for stream, n in zip(self._streams, counts, strict=True) if n])

    def seek(self, positions: list[Position]) -> None:
        """A stream with no position stays at its start."""
        for stream, position in zip(self._streams, positions, strict=False):
            stream.seek(position)

    def repeats(self, sequences: int) -> dict[str, float]:
        """How often a run of that many reads each text whose end has been seen."""
        return {
            stream.name: share * sequences / size
            for stream, share in zip(self._streams, self._shares, strict=True)
            if (size := stream.position.corpus_windows)
        }
