"""Read a checkpoint's tensors one at a time, under the names that the full model gives them."""

import re
from collections.abc import Iterable
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from surgery.checkpoint.packing import stored_shapes
from surgery.checkpoint.source import Source
from surgery.errors import SurgeryError

# Buffers that old versions of transformers saved, and now rebuilds from the config.
STALE_BUFFERS = re.compile(r"\.((attn|attention)\.(bias|masked_bias)|rotary_emb\.inv_freq)$")


class TensorReader:
    def __init__(self, source: Source) -> None:
        self.name = source.name
        self.architecture = source.architecture
        self.files = source.weight_files()
        self._locations: dict[str, tuple[Any, str]] = {}
        for path in self.files:
            try:
                # A memory map would keep every page that was read resident.
                shard = safe_open(path, framework="pt", backend="pread")
            except SafetensorError as error:
                raise SurgeryError(f"{path} is truncated or damaged ({error}). Download it again.") from error
            for key in shard.offset_keys():
                if not STALE_BUFFERS.search(key):
                    self._locations[self._full_name(key)] = shard, key
        self._check_complete()

    @property
    def total_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.files)

    def names(self, layer: int | None) -> list[str]:
        """The tensors of one block, or with None, those outside every block."""
        if layer is not None:
            return [
                name for name in self._locations if name.startswith(self.architecture.block_prefix(layer))
            ]
        blocks = tuple(map(self.architecture.block_prefix, range(self.architecture.layers)))
        return [name for name in self._locations if not name.startswith(blocks)]

    def shape(self, name: str) -> tuple[int, ...]:
        shard, key = self._locate(name)
        return tuple(shard.get_slice(key).get_shape())

    def read(self, name: str) -> Tensor:
        shard, key = self._locate(name)
        return shard.get_tensor(key)

    def read_all(self, names: Iterable[str]) -> dict[str, Tensor]:
        return {name: self.read(name) for name in names}

    def _locate(self, name: str) -> tuple[Any, str]:
        if name not in self._locations:
            raise SurgeryError(f"{self.name} lacks the tensor {name}. Download or save it again.")
        return self._locations[name]

    def _full_name(self, key: str) -> str:
        """Checkpoints of a bare base model, the real GPT-2 among them, leave its prefix out."""
        family = self.architecture.family
        root = key.partition(".")[0]
        if root == "lm_head":
            return family.head + key.removeprefix(root)
        return key if root in (family.base, family.head) else f"{family.base}.{key}"

    def _check_complete(self) -> None:
        """transformers loads an incomplete checkpoint with random weights in the gaps, so look first."""
        architecture, family = self.architecture, self.architecture.family
        self._locate(f"{family.base}.{family.embedding}.weight")
        self._locate(f"{family.base}.{family.final_norm}.weight")
        self._locate(architecture.head_weight)
        prefixes = list(map(architecture.block_prefix, range(architecture.layers)))
        in_any_block = {
            name.removeprefix(prefix)
            for layer, prefix in enumerate(prefixes)
            for name in self.names(layer)
            if not name.startswith(architecture.attention_prefix(layer))
        }
        for layer, prefix in enumerate(prefixes):
            for suffix in sorted(in_any_block):
                self._locate(prefix + suffix)
            shapes = stored_shapes(architecture, layer)
            for name, shape in shapes.items():
                if self.shape(name) != shape:
                    raise SurgeryError(
                        f"{self.name}: {name} has shape {self.shape(name)}, but config.json implies {shape}. "
                        "Check its head counts and head_dim."
                    )
            for name in self.names(layer):
                if name.startswith(architecture.attention_prefix(layer)) and name not in shapes:
                    raise SurgeryError(
                        f"{self.name} holds {name}, which its config.json does not call for. "
                        "Check that the config belongs to these weights, and that they are not quantised."
                    )
