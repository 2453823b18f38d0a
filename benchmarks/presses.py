"""A conversion beside kvpress, at the same share of the cache, on people's questions about a full context.

pip install --no-deps kvpress cachetools fire termcolor    # it pins an older transformers
python benchmarks/presses.py MODEL CONVERTED squad.jsonl --context 4096

A row of the file has a paragraph as `context`, and `qas`, each with a `question` and its `answers`. A press
reads the paragraphs with its whole cache, and then shrinks it. The questions follow, and are never pressed.
"""

import json
import random
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click
import kvpress
import records
import torch
from datasets import Dataset
from transformers import DynamicCache

from surgery.checkpoint.loading import load_model
from surgery.checkpoint.source import Source
from surgery.common.runtime import Runtime
from surgery.data.shipped import shipped_texts
from surgery.text.sources import encoder_of

PRESSES = {
    "Expected Attention": kvpress.ExpectedAttentionPress,
    "Compactor": kvpress.CompactorPress,
    "SnapKV": kvpress.SnapKVPress,
    "KeyDiff": kvpress.KeyDiffPress,
}
DUO_KEPT = 128 + 256  # the first and the last tokens of a streaming head
Quiz = tuple[list[int], list[int], list[range]]  # the paragraphs, the questions, and each answer among those


def quiz(rows: list[dict[str, Any]], encode: Callable[[str], list[int]], context: int, seed: int) -> Quiz:
    draw, read, pairs = random.Random(seed), list[int](), []
    for row in draw.sample(rows, len(rows)):
        asked, paragraph = draw.choice(row["qas"]), encode(row["context"] + "\n\n")
        pair = (
            encode(f"\n\nQuestion: {asked['question'].strip()}\nAnswer:"),
            encode(f" {asked['answers'][0]}"),
        )
        size = len(read + paragraph) + sum(len(part) for each in (*pairs, pair) for part in each)
        if len(paragraph) <= 180 and len(pair[1]) <= 6 and size <= context:
            read, pairs = read + paragraph, [*pairs, pair]
    questions, answers = list[int](), []
    for question, answer in draw.sample(pairs, len(pairs)):
        questions += question + answer
        answers.append(range(len(questions) - len(answer), len(questions)))
    return read, questions, answers


def for_kvpress(module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """kvpress reads arguments that transformers no longer passes. The keys that it hides are masked here.

    Its own way is a fake key that every query shuns, and there is none for so many queries at once.
    """
    cache, positions = kwargs.get("past_key_values", kwargs.get("cache")), kwargs["position_ids"][0]
    if hidden := vars(module).pop("masked_key_indices", None):
        mask = kwargs["attention_mask"].repeat(1, module.config.num_key_value_heads, 1, 1)
        mask[0, hidden[1], :, hidden[2]] = False
        kwargs["attention_mask"] = mask.repeat_interleave(module.num_key_value_groups, dim=1)
    return args, kwargs | {"cache_position": positions, "past_key_values": cache}


def duo_attention(model: Any, share: float, context: int) -> Any:
    """kvpress's own scoring of heads, on our calibration prose in place of the books that it downloads."""
    prose = "".join(shipped_texts("calibration")["prose"])
    books = Dataset.from_dict({"chapter": [prose[n * len(prose) // 50 :][:2000] for n in range(50)]})
    press = kvpress.DuoAttentionPress((1 - share) / (1 - DUO_KEPT / context), on_the_fly_scoring=True)
    with patch("kvpress.presses.duo_attention_press.load_dataset", return_value=books), press(model):
        return press


@torch.no_grad()
def scores(model: Any, quizzes: list[Quiz], press: Any = None) -> tuple[torch.Tensor, int]:
    """Each answer's log-probability, and how many are the likeliest throughout."""
    found, right = [], 0
    for read, questions, answers in quizzes:
        cache, tokens = DynamicCache(), torch.tensor([read + questions], device=model.device)
        with press(model) if press else nullcontext():
            model(tokens[:, : len(read)], past_key_values=cache, logits_to_keep=1)
        positions = torch.arange(len(read), tokens.shape[1], device=model.device)[None]
        logits = model(tokens[:, len(read) :], past_key_values=cache, position_ids=positions).logits[0].cpu()
        for span in answers:
            own, truth = (
                logits[span.start - 1 : span.stop - 1].float().log_softmax(1),
                torch.tensor(questions)[span],
            )
            found.append(own.gather(1, truth[:, None]).sum())
            right += bool((own.argmax(1) == truth).all())
    return torch.stack(found), right


def rows(model: str, converted: str, squad: Path, context: int, sequences: int) -> Iterator[dict[str, Any]]:
    source, ours, runtime = Source.locate(model), Source.locate(converted), Runtime.choose()
    paragraphs = list(map(json.loads, squad.read_text("utf-8").splitlines()))
    quizzes = [quiz(paragraphs, encoder_of(source).ids, context, seed) for seed in range(sequences)]
    held, whole = (each.architecture.cache_bytes(context, "bfloat16") for each in (ours, source))
    loaded = load_model(source, runtime)
    for block in loaded.model.layers:
        block.self_attn.register_forward_pre_hook(for_kvpress, with_kwargs=True)
    theirs, right = scores(loaded, quizzes)

    def row(name: str, share: float, found: torch.Tensor, right: int) -> dict[str, Any]:
        losses = theirs - found
        lost = {
            "Log-probability lost": losses.mean().item(),
            "Its error": losses.std().item() / len(losses) ** 0.5,
        }
        return {"Method": name, "Cache, %": 100 * share, f"Right of {len(losses)}": right, **lost}

    yield row("The source", 1, theirs, right)
    yield row("Windows by head", held / whole, *scores(load_model(ours, runtime), quizzes))
    for name, press in PRESSES.items():
        yield row(name, held / whole, *scores(loaded, quizzes, press(compression_ratio=1 - held / whole)))
    yield row(
        "DuoAttention", held / whole, *scores(loaded, quizzes, duo_attention(loaded, held / whole, context))
    )


@click.command(help=__doc__)
@click.argument("model")
@click.argument("converted")
@click.argument("squad", type=click.Path(exists=True, path_type=Path))
@click.option("--context", default=4096)
@click.option("--sequences", default=9)
def main(model: str, converted: str, squad: Path, context: int, sequences: int) -> None:
    records.save(rows(model, converted, squad, context, sequences), model)


if __name__ == "__main__":
    main()
