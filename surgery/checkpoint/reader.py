"""Read a checkpoint's tensors one at a time, under the names that the full model gives them."""

import re
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from surgery.architecture.model import Architecture
from surgery.architecture.supported import QUANTISED
from surgery.checkpoint.shards import PickledShard, WeightFile, open_shard
from surgery.checkpoint.source import Source
from surgery.errors import SurgeryError
from surgery.modeling.family import Family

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
        shards, family = list(map(open_shard, self.files)), self.architecture.family
        self._prefixes = _text_prefixes([key for shard in shards for key in shard.shapes], family)
        for shard in shards:
            for key in shard.shapes:
                if STALE_BUFFERS.search(key) or is_draft(name := self._full_name(key), self.architecture):
                    continue
                if key in shard.quantised and not name.endswith(".position_ids"):
                    raise SurgeryError(
                        f"{self.name} stores {key} in fewer than 16 bits or as integers, so it {QUANTISED}"
                    )
                self._locations[name] = shard, key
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
        stated = self.architecture.setting("tie_word_embeddings")
        if self.architecture.family.wrapper:  # each has its own default, and its own place for the key
            stated = stated or self.architecture.config.get("tie_word_embeddings", True)
        tied = stated and own not in self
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

    def read_all(self, names: Iterable[str], device: torch.device | str = "cpu") -> dict[str, Tensor]:
        return {name: self.read(name).to(device) for name in names}

    def _locate(self, name: str) -> tuple[WeightFile, str]:
        if name not in self._locations:
            raise SurgeryError(f"{self.name} lacks the tensor {name}. Download or save it again.")
        return self._locations[name]

    def _full_name(self, key: str) -> str:
        """Checkpoints of a bare base model, the real GPT-2 among them, leave its prefix out."""
        family = self.architecture.family
        if family.wrapper:
            return _with_prefix(key, self._prefixes)
        key = key.replace("model.language_model.", "model.")  # as transformers saves Qwen3.5's text model
        root, prefix = key.partition(".")[0], family.base.partition(".")[0]
        if root == "lm_head":
            return family.head + key.removeprefix(root)
        return key if root in (prefix, family.head) or family.encoder_decoder else f"{prefix}.{key}"

    def stored_name(self, name: str) -> str:
        """For an output. A wrapper keeps its source's names, since its towers do."""
        if not self._prefixes or (name in self and self._locations[name][1] == name):
            return name
        return _with_prefix(name, {full: stored for stored, full in self._prefixes.items() if full != stored})

    def _check_outside_attention(self) -> None:
        """transformers loads an incomplete checkpoint with random weights in the gaps, so look first."""
        architecture, family = self.architecture, self.architecture.family
        needed = [architecture.embedding_weight, self.head_weight]
        if family.norm_gain_offset is not None:
            needed.append(f"{family.base}.{family.final_norm}.weight")
        if family.head_bias:
            needed.append(f"{family.head}.bias")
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
            varying, blocks = f"{family.attention}.", defaultdict(set)
            for number, rest in members:
                if not (rest.startswith(varying) or rest.endswith(POSITION_BIAS)):
                    blocks[int(number)].add(rest)
            # A block with experts, or one that is linear already, is compared with its like.
            alike = defaultdict(list)
            for block in range(depth):
                native = family.linear_module and not architecture.shapes[block].convertible
                alike[native, any(".experts." in rest for rest in blocks[block])].append(block)
            for group in alike.values():
                common = sorted(set().union(*(blocks[block] for block in group)))
                needed += [f"{stack}{block}.{rest}" for block in group for rest in common]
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


def is_draft(name: str, architecture: Architecture) -> bool:
    """Whether a tensor belongs to a layer for speculative decoding."""
    extra = architecture.feature("num_nextn_predict_layers")
    past = range(architecture.layers, architecture.layers + (min(extra, 8) if type(extra) is int else 0))
    pattern = architecture.family.draft
    return bool(pattern and re.search(rf"(^|\.){pattern}", name)) or name.startswith(
        tuple(map(architecture.block_prefix, past))
    )


def _text_prefixes(keys: list[str], family: Family) -> dict[str, str]:
    """Of a wrapper: the stored prefixes of its text model and its head, each with the loaded one."""
    if not family.wrapper:
        return {}
    found = {}
    for marker, full in ((f"{family.embedding}.weight", f"{family.base}."), (f"{family.head}.weight", "")):
        if key := next((key for key in keys if key.endswith(marker)), None):
            module = "" if full else f"{family.head}."
            found[key.removesuffix(marker) + module] = full + module
    return found


def _with_prefix(name: str, prefixes: dict[str, str]) -> str:
    """An older Qwen2.5-VL's text model is `model`, and a newer one's tower is `model.visual`."""
    old = next((each for each in prefixes if name.startswith(each) and ".visual." not in name), "")
    return prefixes.get(old, "") + name.removeprefix(old)
