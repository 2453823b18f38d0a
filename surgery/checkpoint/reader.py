"""Read a checkpoint's tensors one at a time, under the names that the full model gives them."""

import re
from collections import defaultdict
from collections.abc import Iterable

from torch import Tensor

from surgery.architecture.supported import QUANTISED
from surgery.checkpoint.shards import PickledShard, WeightFile, open_shard
from surgery.checkpoint.source import Source
from surgery.errors import SurgeryError

# What old versions of transformers saved, and now rebuilds from the config or never reads.
STALE_BUFFERS = re.compile(
    r"\.((attn|attention)\.(bias|masked_bias)|rotary_emb\.inv_freq"
    r"|EncDecAttention\.relative_attention_bias\.weight)$"
)
POSITION_BIAS = "relative_attention_bias.weight"  # in the first block alone, and the same after grouping


class TensorReader:
    def __init__(self, source: Source) -> None:
        self.name = source.name
        self.architecture = source.architecture
        self.files = source.weight_files()
        self._locations: dict[str, tuple[WeightFile, str]] = {}
        self._last_read: WeightFile | None = None
        for shard in map(open_shard, self.files):
            for key in shard.shapes:
                if STALE_BUFFERS.search(key):
                    continue
                if key in shard.quantised:
                    raise SurgeryError(
                        f"{self.name} stores {key} in fewer than 16 bits or as integers, so it {QUANTISED}"
                    )
                self._locations[self._full_name(key)] = shard, key
        self._by_layer: dict[int | None, list[str]] = defaultdict(list)
        layers = {self.architecture.block_prefix(layer): layer for layer in range(self.architecture.layers)}
        depth = next(iter(layers)).count(".")
        for name in self._locations:
            self._by_layer[layers.get(".".join(name.split(".")[:depth]) + ".")].append(name)
        self._check_outside_attention()
        self._check_attention()

    def __contains__(self, name: str) -> bool:
        return name in self._locations

    @property
    def total_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.files)

    @property
    def head_weight(self) -> str:
        """A stored head wins even if the config ties it, as in transformers."""
        own = f"{self.architecture.family.head}.weight"
        tied = self.architecture.setting("tie_word_embeddings") and own not in self
        return self.architecture.embedding_weight if tied else own

    def names(self, layer: int | None) -> list[str]:
        """The tensors of one block, or with None, those outside every block."""
        return self._by_layer[layer]

    def shape(self, name: str) -> tuple[int, ...]:
        shard, key = self._locate(name)
        return shard.shapes[key]

    def read(self, name: str) -> Tensor:
        shard, key = self._locate(name)
        if shard is not self._last_read and isinstance(self._last_read, PickledShard):
            self._last_read.release()
        self._last_read = shard
        return shard.read(key)

    def read_all(self, names: Iterable[str]) -> dict[str, Tensor]:
        return {name: self.read(name) for name in names}

    def _locate(self, name: str) -> tuple[WeightFile, str]:
        if name not in self._locations:
            raise SurgeryError(f"{self.name} lacks the tensor {name}. Download or save it again.")
        return self._locations[name]

    def _full_name(self, key: str) -> str:
        """Checkpoints of a bare base model, the real GPT-2 among them, leave its prefix out."""
        family = self.architecture.family
        root, prefix = key.partition(".")[0], family.base.partition(".")[0]
        if root == "lm_head":
            return family.head + key.removeprefix(root)
        return key if root in (prefix, family.head) or family.encoder_decoder else f"{prefix}.{key}"

    def _check_outside_attention(self) -> None:
        """transformers loads an incomplete checkpoint with random weights in the gaps, so look first."""
        architecture, family = self.architecture, self.architecture.family
        needed = [architecture.embedding_weight, self.head_weight]
        needed += [f"{family.base}.{family.final_norm}.weight"] * (family.norm_gain_offset is not None)
        needed += [f"{family.head}.bias"] * family.head_bias
        for stack, depth in architecture.stacks.items():
            # What any block has, all must have. Only their attention may differ.
            members = [
                name.removeprefix(stack).split(".", 1) for name in self._locations if name.startswith(stack)
            ]
            if beyond := {block for block, _ in members} - set(map(str, range(depth))):
                raise SurgeryError(
                    f"{self.name} holds {stack}{min(beyond)}, but its config.json gives {depth} layers. "
                    "Check that the config belongs to these weights."
                )
            varying = f"{family.attention}."
            common = {
                rest for _, rest in members if not (rest.startswith(varying) or rest.endswith(POSITION_BIAS))
            }
            needed += [f"{stack}{block}.{rest}" for block in range(depth) for rest in sorted(common)]
        for name in needed:
            self._locate(name)

    def _check_attention(self) -> None:
        for layer in range(self.architecture.layers):
            shapes = self.architecture.attention_tensors(layer)
            prefix = self.architecture.attention_prefix(layer)
            for name, spec in shapes.items():
                if self.shape(name) != (shape := spec.size):
                    raise SurgeryError(
                        f"{self.name}: {name} has shape {self.shape(name)}, but config.json implies {shape}. "
                        "Check its head counts and head_dim."
                    )
            for name in self.names(layer):
                if name.startswith(prefix) and name not in shapes and name != prefix + POSITION_BIAS:
                    raise SurgeryError(
                        f"{self.name} holds {name}, which its config.json does not call for. "
                        "Check that the config belongs to these weights, and that they are not quantised."
                    )
