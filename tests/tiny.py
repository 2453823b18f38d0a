"""Tiny random checkpoints of every family, built offline."""

import json
import random
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoConfig, AutoModelForCausalLM, GPT2Tokenizer

from surgery.checkpoint.loading import load_model, model_class, model_config
from surgery.checkpoint.side_files import write_side_files
from surgery.checkpoint.source import Source
from surgery.modeling.linear_shape import LinearShape
from surgery.runtime import Runtime

HEADS, HEAD_DIM, LAYERS, POSITIONS = 4, 8, 2, 64
END = "<|endoftext|>"
VOCABULARY = {token: index for index, token in enumerate([END, *sorted(ByteLevel.alphabet())])}
CHAT_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)

COMMON = {
    "hidden_size": HEADS * HEAD_DIM,
    "num_attention_heads": HEADS,
    "num_hidden_layers": LAYERS,
    "max_position_embeddings": POSITIONS,
    "vocab_size": len(VOCABULARY),
    "bos_token_id": 0,
    "eos_token_id": 0,
}
LLAMA_LIKE = {"intermediate_size": 48, "num_key_value_heads": HEADS}
# One entry a family. Each turns on what is peculiar to it.
CONFIGS = {
    "llama": LLAMA_LIKE | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": LLAMA_LIKE | {"head_dim": 12, "sliding_window": 8},
    "qwen2": LLAMA_LIKE | {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "gpt2": {"n_inner": 48, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"intermediate_size": 48, "rotary_pct": 0.5},
}
LINEAR = {
    "mixer": "gated-delta",
    "query_heads": 2,
    "key_heads": 2,
    "value_heads": 4,
    "key_dim": 8,
    "value_dim": 6,
    "output_bias": False,
}
# Query, key and value heads: ratios of 1:1, 2:1, 4:1 and 1:2, then three counts that all differ.
HEAD_COUNTS = [(2, 2, 2), (2, 2, 4), (2, 2, 8), (4, 4, 2), (8, 2, 4), (1, 4, 2)]


def heads(counts):
    return dict(zip(("query_heads", "key_heads", "value_heads"), counts, strict=True))


def build(family, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **COMMON | CONFIGS[family] | changes)
    return randomised(AutoModelForCausalLM.from_config(config))


def randomised(model):
    with torch.no_grad():
        # Default biases of 0 and gains of 1 would hide faults.
        for name, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and name.endswith(("weight", "gain"))
            parameter.normal_(mean=float(is_gain), std=0.15)
    return model.eval()


def save(model, folder, chat=False):
    model.save_pretrained(folder)
    tokenizer = GPT2Tokenizer(vocab=VOCABULARY, merges=[])
    tokenizer.chat_template = CHAT_TEMPLATE if chat else None
    tokenizer.save_pretrained(folder)
    return Path(folder)


def hybrid(family, shapes, folder, **changes):
    """A checkpoint with random linear layers. `shapes` gives each one's departures from LINEAR."""
    source = Source.locate(save(build(family, **changes), f"{folder}-source"))
    linear = {layer: LinearShape(**LINEAR | shape) for layer, shape in shapes.items()}
    architecture = source.architecture.with_linear(linear)
    Path(folder).mkdir()
    model = randomised(model_class(architecture)(model_config(architecture)))
    model.save_pretrained(folder)
    write_side_files(source, architecture, Path(folder))
    return Path(folder)


def load(folder):
    return load_model(Source.locate(folder), Runtime.choose("cpu", "float32"))


def tokens(batch=2, length=20):
    return torch.randint(1, len(VOCABULARY), (batch, length), generator=torch.Generator().manual_seed(1))


@torch.no_grad()
def logits(model):
    return (load(model) if isinstance(model, Path) else model)(tokens()).logits


def tensors(folder):
    return {name: t for path in sorted(folder.glob("*.safetensors")) for name, t in load_file(path).items()}


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    edited = change({name: tensor.clone() for name, tensor in load_file(path).items()})
    save_file(edited, path, metadata={"format": "pt"})


def edit_config(folder, remove=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in remove}))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def prose(lines=400, seed=0):
    draw = random.Random(seed)
    letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789é"
    words = ["".join(draw.choices(letters, k=draw.randint(2, 7))) for _ in range(200)]
    return "".join(" ".join(draw.choices(words, k=8)) + "\n" for _ in range(lines))


def attention_views(model):
    """For each layer, writable views of (Q, K, V) weights and biases as [heads, head_dim, inputs], and of O.

    Written from transformers' modelling code, apart from the package's own unpacking, to check it.
    """
    for module in model.modules():
        if hasattr(module, "c_attn"):
            fused = module.c_attn.weight.data.T, module.c_attn.bias.data[:, None]
            parts = [t.unflatten(0, (3, HEADS, -1)).unbind(0) for t in fused]
            o = module.c_proj.weight.data.T
        elif hasattr(module, "query_key_value"):
            fused = module.query_key_value.weight.data, module.query_key_value.bias.data[:, None]
            parts = [t.unflatten(0, (HEADS, 3, -1)).unbind(1) for t in fused]
            o = module.dense.weight.data
        elif hasattr(module, "q_proj"):
            linears = module.q_proj, module.k_proj, module.v_proj
            parts = [[linear.weight.data.unflatten(0, (-1, module.head_dim)) for linear in linears]]
            if module.q_proj.bias is not None:
                parts.append([linear.bias.data.view(-1, module.head_dim, 1) for linear in linears])
            o = module.o_proj.weight.data
        else:
            continue
        yield parts, o.unflatten(1, (HEADS, -1))


def repeat_heads(model, groups):
    """Make an MHA model what a GQA model expands to: each run of K/V heads holds copies of one."""
    for parts, _ in attention_views(model):
        for _, k, v in parts:
            for heads in (k, v):
                heads.copy_(heads[:: HEADS // groups].repeat_interleave(HEADS // groups, dim=0))
    return model


def disguise_heads(model):
    """Shuffle an MHA model's heads and give each a basis of its own, leaving its function as it was."""
    torch.manual_seed(2)
    rotary = getattr(model.base_model, "rotary_emb", None)
    pairs = 0 if rotary is None else len(rotary.inv_freq)

    def invertible(size):
        return torch.linalg.qr(torch.randn(HEADS, size, size)).Q * (0.5 + torch.rand(HEADS, 1, size))

    for parts, o in attention_views(model):
        head_dim, order = o.shape[-1], torch.tensor([2, 0, 3, 1])
        # Only a complex factor for each pair commutes with RoPE.
        turn = torch.polar(0.5 + torch.rand(HEADS, pairs), 6 * torch.rand(HEADS, pairs))
        a, b = turn.real.diag_embed(), turn.imag.diag_embed()
        turned = torch.cat([torch.cat([a, -b], dim=2), torch.cat([b, a], dim=2)], dim=1)
        keys = torch.stack(list(map(torch.block_diag, turned, invertible(head_dim - 2 * pairs))))
        values = invertible(head_dim)
        for q, k, v in parts:
            for heads, change in ((q, keys.inverse().mT), (k, keys), (v, values)):
                heads.copy_((change @ heads)[order])
        o.copy_(torch.einsum("nhd,hde->nhe", o, values.inverse())[:, order])
    return model
