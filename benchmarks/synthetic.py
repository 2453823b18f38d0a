"""Write a Llama with random weights, by default shaped like Llama-2-7B. Its tokenizer has a token a byte.

python benchmarks/synthetic.py FOLDER
"""

from pathlib import Path

import click
import torch
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel
from transformers import GPT2Tokenizer, LlamaConfig, LlamaForCausalLM

from surgery.checkpoint.files import INDEX
from surgery.common.json_yaml import write_json

SHARD_BYTES = 4 * 10**9
DISTINCT_WEIGHTS = 2**22 + 1  # repeated, since drawing billions takes minutes


def write(folder: Path, layers: int, heads: int, head_dim: int, vocabulary: int) -> None:
    config = LlamaConfig(
        hidden_size=heads * head_dim,
        intermediate_size=heads * head_dim * 43 // 16,
        num_attention_heads=heads,
        num_hidden_layers=layers,
        vocab_size=vocabulary,
        max_position_embeddings=4096,
        dtype="float16",
    )
    config.save_pretrained(folder)
    tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    GPT2Tokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=[]).save_pretrained(
        folder
    )
    with torch.device("meta"):
        shapes = LlamaForCausalLM(config).state_dict()
    weight_map, written = {}, 0
    for name, tensor in shapes.items():
        weight_map[name] = f"model-{written // SHARD_BYTES}.safetensors"
        written += 2 * tensor.numel()
    torch.manual_seed(0)
    noise = (0.02 * torch.randn(DISTINCT_WEIGHTS)).half()

    def drawn(like: torch.Tensor) -> torch.Tensor:
        if like.ndim == 1:
            return torch.ones(like.shape).half()
        repeated = noise.roll(int(torch.randint(len(noise), ()))).repeat(like.numel() // len(noise) + 1)
        return repeated[: like.numel()].view(like.shape).clone()

    for file in set(weight_map.values()):
        save_file({name: drawn(shapes[name]) for name in shapes if weight_map[name] == file}, folder / file)
    write_json(folder / INDEX, {"metadata": {"total_size": written}, "weight_map": weight_map})


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--layers", default=32)
@click.option("--heads", default=32)
@click.option("--head-dim", default=128)
@click.option("--vocabulary", default=32_000)
def main(folder: Path, layers: int, heads: int, head_dim: int, vocabulary: int) -> None:
    write(folder, layers, heads, head_dim, vocabulary)


if __name__ == "__main__":
    main()
