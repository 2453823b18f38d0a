"""Flags that several commands share."""

from collections.abc import Callable
from typing import Any, get_args

import click

from surgery.settings.choices import Dtype, Engine, Method, Mixer


def options(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


json_option = click.option(
    "--json", "json_wanted", is_flag=True, help="Print one JSON object and nothing else."
)
engine_option = click.option(
    "--for", "engine", type=click.Choice(get_args(Engine)), help="Permit only shapes that this loads."
)
seed_option = click.option("--seed", type=int, help="[default: 0]")
method_options = options(
    click.option("--groups", type=int, metavar="G", help="K/V heads to keep; 1 is MQA."),
    click.option("--keep", type=float, metavar="SHARE", help="Or keep at most this share of them, as 0.25."),
    click.option(
        "--method",
        type=click.Choice(get_args(Method)),
        help="How to share heads. Only fit gives a usable model without training.  "
        "[default: mean, or fit beside linear layers]",
    ),
    engine_option,
    seed_option,
)
linear_options = options(
    click.option(
        "--linear-layers",
        metavar="SPEC",
        help="Layers to swap to linear attention: a share to choose by measurement, as 50%, or 1,3,5-9.",
    ),
    click.option("--mixer", type=click.Choice(get_args(Mixer)), help="[default: gated-delta]"),
    click.option(
        "--key-heads", type=int, metavar="H", help="Of a linear layer.  [default: the source's query heads]"
    ),
    click.option(
        "--value-heads",
        type=int,
        metavar="N",
        help="Alone, it widens a model's linear layers.  [default: 2 x H]",
    ),
    click.option("--value-ratio", metavar="RATIO", help="Or N to H: 2:1, 1:2, one for each layer, or grow."),
    click.option("--query-heads", type=int, metavar="Q", help="[default: H]"),
    click.option("--key-dim", type=int, metavar="D", help="[default: the source's head size]"),
    click.option("--value-dim", type=int, metavar="D", help="[default: the source's head size]"),
)
latent_options = options(
    click.option(
        "--latent-dim", type=int, metavar="R", help="Convert to MLA, caching a latent of this width."
    ),
    click.option(
        "--rope-dim", type=int, metavar="r", help="And a rotary key of this.  [default: up to 64 under RoPE]"
    ),
    click.option("--latent-norm", is_flag=True, default=None, help="With DeepSeek's RMSNorm on the latent."),
)
folder_options = options(
    click.option("-o", "--output", metavar="DIR", help="[default: MODEL, followed by what was done to it]"),
    click.option("--overwrite", is_flag=True, help="Replace an earlier output."),
)
output_options = options(
    folder_options,
    click.option("--resume", is_flag=True, help="Go on from what a killed run had saved."),
    click.option("--dry-run", is_flag=True, help="Only estimate the download, disk, memory and time."),
)
device_option = click.option("--device", help="cuda, cuda:1, mps or cpu.  [default: the first there is]")
trust_option = click.option(
    "--trust-remote-code", is_flag=True, help="Let a checkpoint's own tokenizer code run."
)
private_option = click.option(
    "--private", is_flag=True, default=None, help="Make a private repo, and stop if it is already public."
)
target_option = click.option(
    "--target-field", metavar="NAME", help="For T5, the field that holds a row's target.  [default: target]"
)
windows_option = click.option(
    "--windows",
    type=int,
    metavar="N",
    help="Sequences to score, or for T5, pairs.  [default: up to 8, or 128]",
)
tune_option = click.option(
    "--tune/--no-tune", default=None, help="End a fit by tuning its gains on KL.  [default: tune]"
)
exam_options = options(
    windows_option,
    click.option("--speed/--no-speed", default=None, help="Time prefill and decoding.  [default: speed]"),
    click.option(
        "--contexts", metavar="L,L", help="Time at these too, as 1k,8k.  [default: three in a report]"
    ),
    click.option("--batch-sizes", metavar="B,B", help="And in batches of these, as 1,16."),
    click.option("--largest-batch", is_flag=True, default=None, help="Find what a CUDA GPU can hold."),
    click.option(
        "--recall/--no-recall", default=None, help="Run passkey and copy probes.  [default: recall]"
    ),
    click.option(
        "--recall-lengths", metavar="L,L", help="As 1k,4k.  [default: 1/8, 1/2 and all of --seq-len]"
    ),
    click.option("--chat/--no-chat", default=None, help="Judge a chat model's replies.  [default: chat]"),
    click.option("--tasks", metavar="TASK,TASK", help="Of lm-evaluation-harness, by name or YAML file."),
    click.option("--task-limit", type=int, metavar="N", help="Examples of each task.  [default: all]"),
    click.option("--prompt", help="Also show how each model continues this text."),
)


def text_options(purpose: str, seq_len: str) -> Callable[[Any], Any]:
    formats = "a text, JSON Lines or Parquet file, a folder of them, or a Hub data set as ID[:CONFIG[:SPLIT]]"
    return options(
        click.option("--data", metavar="DATA", help=purpose.format(formats)),
        click.option(
            "--text-field", metavar="NAME", help="The field that holds a row's text.  [default: text]"
        ),
        click.option("--seq-len", type=int, metavar="L", help=f"Tokens in a sequence.  [default: {seq_len}]"),
    )


def compute_options(dtypes: Any = Dtype) -> Callable[[Any], Any]:
    return options(
        device_option,
        click.option(
            "--dtype",
            type=click.Choice(get_args(dtypes)),
            help="To compute in.  [default: bfloat16 where the hardware has it]",
        ),
        trust_option,
    )


def by_part_option(flag: str, value: str, description: str) -> Callable[[Any], Any]:
    def collect(_context: Any, _parameter: Any, given: tuple[str, ...]) -> dict[str, str] | None:
        pairs = (each.strip().rpartition("=") for several in given for each in several.split(","))
        return {part or "default": number for part, _, number in pairs} or None

    return click.option(flag, multiple=True, metavar=f"[PART=]{value}", callback=collect, help=description)


budget_options = options(
    click.option("--pretraining-tokens", metavar="N", help="What a --tokens of 5% is a share of, as 300B."),
    click.option(
        "--batch-size",
        type=int,
        metavar="B",
        help="Sequences a step, over all processes.  [default: grows with --tokens]",
    ),
    click.option(
        "--micro-batch-size",
        type=int,
        metavar="B",
        help="Sequences in memory at once.  [default: 2048 tokens]",
    ),
    click.option(
        "--gradient-checkpointing", is_flag=True, default=None, help="Recompute blocks to save memory."
    ),
    click.option("--max-time", metavar="TIME", help="Finish the model within this time, as 45m or 2h."),
    click.option(
        "--save-every", type=int, metavar="STEPS", help="For --resume.  [default: every 15 minutes]"
    ),
)
