"""The commands. Each is a thin call of the function of its name, which is imported only when it runs."""

import json
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any, get_args

import click

import surgery
from surgery.choices import Dtype, Method, StoredDtype
from surgery.cli.tuning import tuned_process


def options(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")
method_options = options(
    click.option("--groups", type=int, metavar="G", help="K/V heads to keep; 1 is MQA."),
    click.option("--keep", type=float, metavar="SHARE", help="Or keep at most this share of them, as 0.25."),
    click.option(
        "--method",
        type=click.Choice(get_args(Method)),
        help="How to share heads. Only fit gives a usable model without training.  [default: mean]",
    ),
    click.option("--seed", type=int, help="[default: 0]"),
)
output_options = options(
    click.option("-o", "--output", metavar="DIR", help="[default: MODEL-gqaG]"),
    click.option("--overwrite", is_flag=True, help="Replace an earlier output."),
    click.option("--resume", is_flag=True, help="Go on from the last layer that a killed fit finished."),
    click.option("--dry-run", is_flag=True, help="Only estimate the download, disk, memory and time."),
)
compute_options = options(
    click.option("--device", help="cuda, cuda:1, mps or cpu.  [default: the first there is]"),
    click.option(
        "--dtype",
        type=click.Choice(get_args(Dtype)),
        help="To compute in.  [default: bfloat16 where the hardware has it]",
    ),
)
tokens_option = click.option(
    "--tokens", metavar="N", help="Tokens to fit on, as 32768 or 32k.  [default: 64k]"
)
windows_option = click.option(
    "--windows", type=int, metavar="N", help="Windows to score.  [default: up to 8]"
)


def text_options(purpose: str, seq_len: str) -> Callable[[Any], Any]:
    formats = "a text, JSON Lines or Parquet file, a folder of them, or a Hub data set as ID[:CONFIG[:SPLIT]]"
    return options(
        click.option("--data", metavar="DATA", help=purpose.format(formats)),
        click.option(
            "--text-field", metavar="NAME", help="The field that holds a row's text.  [default: text]"
        ),
        click.option("--seq-len", type=int, metavar="L", help=f"Tokens in a window.  [default: {seq_len}]"),
    )


def call(verb: str, as_json: bool, **arguments: Any) -> None:
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    streaming = verb == "convert" and arguments["method"] != "fit"
    try:
        # Whatever a library prints is not a result.
        with tuned_process(streaming), redirect_stdout(sys.stderr):
            result = getattr(surgery, verb)(**{k: v for k, v in arguments.items() if v is not None})
    except surgery.SurgeryError as error:
        raise click.ClickException(str(error)) from error
    if as_json:
        present = asdict(result, dict_factory=lambda items: {k: v for k, v in items if v is not None})
        click.echo(json.dumps(present, indent=2))
    else:
        from surgery.cli.tables import show

        show(result)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(surgery.__version__, prog_name="surgery")
def main() -> None:
    """Shrink the KV cache of a pretrained Hugging Face model. MODEL is a folder or a Hub id."""


@main.command()
@click.argument("model")
@click.option("--context", "--seq-len", type=int, help="Tokens a sequence.  [default: up to 8192]")
@click.option("--batch-size", "--batch", type=int, help="Sequences served at once.  [default: 1]")
@click.option(
    "--tensor-parallel", type=int, metavar="N", help="Show the cache on each of N GPUs, and what loads."
)
@click.option(
    "--dtype", type=click.Choice(get_args(StoredDtype)), help="Of the cache.  [default: the model's]"
)
@json_option
def inspect(**arguments: Any) -> None:
    """Show heads, cache size and valid --groups values, from the config alone."""
    call("inspect", **arguments)


@main.command()
@click.argument("model", default=".")
@method_options
@text_options("Text to fit on: {}.  [default: the model writes its own]", "up to 2048")
@tokens_option
@compute_options
@output_options
@json_option
def convert(**arguments: Any) -> None:
    """Convert a model to GQA or MQA. MODEL defaults to the current folder."""
    call("convert", **arguments)


@main.command()
@click.argument("model")
@click.option("--baseline", metavar="MODEL", help="The model to compare with, usually the source.")
@text_options("Text to score: {}.  [default: the Python manual]", "up to 1024")
@windows_option
@click.option("--batch-size", type=int, metavar="B", help="Windows a step, timing included.  [default: 1]")
@click.option("--speed/--no-speed", default=True, help="Time prefill and decoding.  [default: speed]")
@click.option("--prompt", help="Also show how each model continues this text.")
@compute_options
@json_option
def eval(**arguments: Any) -> None:
    """Measure quality, cache and speed, beside a baseline."""
    call("eval", **arguments)


@main.command()
@click.argument("recipe")
@click.argument("model", required=False)
@method_options
@text_options("Text to fit on, or to score if the recipe fits nothing: {}.", "each stage's")
@tokens_option
@click.option("--eval-data", metavar="DATA", help="Text to score.  [default: the Python manual]")
@windows_option
@compute_options
@output_options
@json_option
def run(**arguments: Any) -> None:
    """Run a YAML recipe, by name or path. Flags win over its values."""
    call("run", **arguments)


@main.command()
@json_option
def recipes(**arguments: Any) -> None:
    """List the shipped recipes."""
    call("recipes", **arguments)
