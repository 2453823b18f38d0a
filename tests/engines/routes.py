"""A tiny model of every route into an engine, from sources that are awkward in some way."""

import torch
from transformers import AutoTokenizer

import surgery
from surgery.architecture.vllm_backend import runs_in_backend
from surgery.modeling.window_shape import WindowShape
from tests import tiny

TOKENS, DECODED, WINDOW = 48, 4, 12
# llama.cpp's converter knows only real tokenizers. The heads are not hidden / heads.
SHAPE = {
    "hidden_size": 96,
    "intermediate_size": 64,
    "num_hidden_layers": 5,
    "head_dim": 32,
    "num_key_value_heads": 2,
    "vocab_size": 49_152,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
}
PLAIN = SHAPE | {"attention_bias": False, "mlp_bias": False}
QWEN2 = SHAPE | {"use_sliding_window": False}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
SCALED = SHAPE | {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}}
WIDE = PLAIN | {"hidden_size": 512, "num_hidden_layers": 2, "num_key_value_heads": 4, "head_dim": 96}
SMALL = {"vocab_size": 49_152, "n_embd": 128, "n_inner": None, "n_positions": 1024}
FIT = {"data": "text.txt", "tokens": 1024, "seq_len": 64, "tune": False, "dtype": "float32"}
WINDOWS = FIT | {"window_layers": "0,1,3", "window": WINDOW}
HYBRID = FIT | {"linear_layers": "0,2"}
MIXED = FIT | {"layers": f"0,3,6: window {WINDOW} logit; 1,4: heads 1"}
BY_HEAD = [
    name for name, row in tiny.ROWS.items() if runs_in_backend(row, [WindowShape(1, 1, 1, summary=True)])
]
BOTH = "vllm", "llama.cpp"
# The family, its config, the conversion, and the engines.
ROUTES = {
    "gqa": ("llama", PLAIN, {"groups": 1}, BOTH),
    "logit, with biases, a tied head and scaled RoPE": ("llama", SCALED, WINDOWS | {"sink": "logit"}, BOTH),
    "logit, of Qwen2, grouped": ("qwen2", QWEN2, WINDOWS | {"sink": "logit", "groups": 1}, BOTH),
    "no sink, of Mistral": ("mistral", SHAPE | {"sliding_window": None}, WINDOWS | {"sink": "none"}, BOTH),
    "no sink, of Qwen2": ("qwen2", QWEN2, WINDOWS | {"sink": "none"}, ("vllm",)),
    "no sink, of Qwen3": ("qwen3", SHAPE | {"tie_word_embeddings": True}, WINDOWS | {"sink": "none"}, BOTH),
    "MLA, with padded heads": ("llama", WIDE, FIT | {"latent_dim": 512}, BOTH),
    "MLA, of any size": ("llama", PLAIN, FIT | {"latent_dim": 48}, ("llama.cpp",)),
    "linear": ("llama", PLAIN | {"num_hidden_layers": 4}, HYBRID, BOTH),
    "linear, with biases": ("qwen2", QWEN2 | {"num_hidden_layers": 4}, HYBRID, ("vllm",)),
    "GPT-2": ("gpt2", SMALL, {"groups": 1}, BOTH),
    "bundled GQA": ("gpt2", SMALL, {"groups": 2}, ("vllm",)),
    "uneven heads": ("llama", PLAIN, FIT | {"layers": "1,3: heads 1"}, ("vllm",)),
    "logit beside uneven heads": ("llama", SCALED | {"num_hidden_layers": 8}, MIXED, ("vllm",)),
    "logit beside uneven heads, of Qwen2": ("qwen2", QWEN2 | {"num_hidden_layers": 8}, MIXED, ("vllm",)),
    "constant": ("llama", SCALED, WINDOWS | {"sink": "constant"}, ("vllm",)),
    "constant, of Qwen3": ("qwen3", SHAPE, WINDOWS | {"sink": "constant"}, ("vllm",)),
    "constant beside uneven heads, of Qwen2": (
        "qwen2",
        QWEN2,
        FIT | {"layers": f"0,3: window {WINDOW} constant; 1: window {WINDOW} constant heads 1; 4: heads 1"},
        ("vllm",),
    ),
    "logit, of Qwen3": ("qwen3", SHAPE, WINDOWS | {"sink": "logit"}, ("vllm",)),
    "no sink beside uneven heads, of Mistral": (
        "mistral",
        SHAPE | {"sliding_window": None},
        FIT | {"layers": f"0: window {WINDOW} none; 1: window {WINDOW} none heads 1; 3: heads 1"},
        ("vllm",),
    ),
    "GPT-NeoX": (
        "gpt_neox",
        {"vocab_size": 49_152, "hidden_size": 128, "max_position_embeddings": 1024},
        {"groups": 2},
        ("vllm",),
    ),
}


def names(engine):
    return [name for name, route in ROUTES.items() if engine in route[3]]


def tokenizer():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def source(family, config, folder):
    """With text.txt beside it."""
    model = tiny.build(family, **config)
    for weight in model.parameters():  # at the usual size, so that logits are too
        weight.data *= 1 if weight.ndim == 1 else 5 * weight.shape[-1] ** -0.5
    tokenizer().save_pretrained(tiny.save(model, folder / "source"))
    (folder / "text.txt").write_text(tiny.prose(), encoding="utf-8")
    return folder / "source"


def convert(name, engine, folder):
    family, config, settings, _ = ROUTES[name]
    settings = settings | ({"data": folder / "text.txt"} if "data" in settings else {})
    surgery.convert(source(family, config, folder), engine=engine, output=folder / "model", **settings)
    if engine == "llama.cpp":  # a Qwen2 would have read it as its own class, which the converter refuses
        tokenizer().save_pretrained(folder / "model")
    return folder / "model"


def by_head(family, folder):
    """With GQA where the family has it, and global heads that lie unevenly among two ranks."""
    row, heads = tiny.ROWS[family], {"num_attention_heads": 8, "num_key_value_heads": 4, "hidden_size": 64}
    config = {"max_position_embeddings": 256, "num_hidden_layers": 4} | (heads if row.native_groups else {})
    if types := tiny.CONFIGS[family].get("layer_types"):
        config["layer_types"] = 2 * types
    if tiny.CONFIGS[family].get("sliding_window"):
        config["sliding_window"] = 32
    saved = tiny.save(tiny.build(family, **config), folder / "source")
    (folder / "text.txt").write_text(tiny.prose(), encoding="utf-8")
    layers = f"0: window {WINDOW} global 1; 1: window {WINDOW} global 0,1,3; 3: window {WINDOW} fitted"
    settings = FIT | {"data": folder / "text.txt", "layers": layers}
    surgery.convert(saved, engine="vllm", output=folder / "model", **settings)
    return folder / "model"


def tokens():
    return torch.randint(100, 40_000, (TOKENS,), generator=torch.Generator().manual_seed(0))


def tolerance(name):
    """A hybrid's export makes its Q/K norms linear, but only nearly."""
    return 1e-2 if name.startswith("linear") else 1e-3
