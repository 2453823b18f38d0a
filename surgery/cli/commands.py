"""The commands. Each is a thin call of the function of its name, which is imported only when it runs."""

import json
import os
import sys
from contextlib import redirect_stdout
from typing import Any, get_args

import click

import surgery
from surgery.cli.options import (
    budget_options,
    by_part_option,
    compute_options,
    device_option,
    engine_option,
    exam_options,
    folder_options,
    json_option,
    latent_options,
    linear_options,
    method_options,
    output_options,
    private_option,
    seed_option,
    target_option,
    text_options,
    trust_option,
    tune_option,
    windows_option,
)
from surgery.cli.process_setup import tuned_process
from surgery.settings.choices import Objective, StoredDtype, Tracker, Trained, TrainingDtype


def call(verb: str, json_wanted: bool, **arguments: Any) -> None:
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    calibrates = (
        arguments.get("method") == "fit" or arguments.get("linear_layers") or arguments.get("latent_dim")
    )
    streaming = verb == "convert" and not calibrates
    try:
        # Whatever a library prints is not a result.
        with tuned_process(streaming), redirect_stdout(sys.stderr):
            result = getattr(surgery, verb)(**{k: v for k, v in arguments.items() if v is not None})
    except surgery.SurgeryError as error:
        raise click.ClickException(str(error)) from error
    if verb == "uptrain" and os.environ.get("RANK", "0") != "0":
        return  # one process of a launch reports for all
    if json_wanted:
        from surgery.common.json_yaml import as_json

        click.echo(json.dumps(as_json(result), indent=2))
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
@linear_options
@latent_options
@text_options("Text to fit on: {}.  [default: the model writes its own]", "up to 2048")
@click.option("--tokens", metavar="N", help="Tokens to fit on, as 32768 or 32k.  [default: 64k]")
@tune_option
@compute_options()
@output_options
@json_option
def convert(**arguments: Any) -> None:
    """Convert a model to GQA, MQA, MLA or linear attention. MODEL defaults to the current folder."""
    call("convert", **arguments)


@main.command()
@click.argument("model")
@click.option(
    "--objective",
    type=click.Choice(get_args(Objective)),
    help="Match the teacher's logits, or predict the text.  [default: distill]",
)
@click.option("--teacher", metavar="MODEL", help="[default: the source in MODEL's surgery.json]")
@text_options("Text to train on: {}.  [default: the teacher writes it]", "up to 2048")
@target_option
@click.option("--assistant-only", is_flag=True, help="In conversations, learn the assistant's turns alone.")
@click.option("--tokens", metavar="N", help="Tokens to train on, as 256k, 5M or 5%.  [default: 1M]")
@budget_options
@click.option("--train", type=click.Choice(get_args(Trained)), help="Which weights.  [default: attention]")
@click.option("--lora-rank", type=int, metavar="R", help="[default: 32]")
@by_part_option("--lr", "RATE", "Peak learning rate, for all or for q, k, v, o or rest.  [default: measured]")
@by_part_option("--clip", "NORM", "Largest gradient norm of each part; 0 is no limit.  [default: 1]")
@click.option(
    "--scale-value-lr",
    is_flag=True,
    help="In linear layers, multiply v's rate by the root of the value ratio.",
)
@click.option(
    "--value-dropout", type=float, metavar="P", help="Of a linear layer's value heads.  [default: 0]"
)
@click.option(
    "--orthogonality",
    type=float,
    metavar="WEIGHT",
    help="A penalty on value heads that share a key and overlap.  [default: 0]",
)
@seed_option
@click.option("--eval-every", type=int, metavar="STEPS", help="On held-out text.  [default: up to 250]")
@click.option("--tracker", type=click.Choice(get_args(Tracker)), help="Also log to this.")
@compute_options(TrainingDtype)
@output_options
@json_option
def uptrain(**arguments: Any) -> None:
    """Recover a converted model by training it."""
    call("uptrain", **arguments)


@main.command()
@click.argument("model")
@click.option("--baseline", metavar="MODEL", help="The model to compare with, usually the source.")
@text_options("Text to score: {}.  [default: the Python manual]", "up to 1024")
@target_option
@click.option("--batch-size", type=int, metavar="B", help="Sequences a step, timing included.  [default: 1]")
@exam_options
@click.option("--fp8-cache", is_flag=True, help="Round MODEL's cache to FP8, and not the baseline's.")
@click.option("--record/--no-record", default=True, help="In an output's model card.  [default: record]")
@compute_options()
@click.option("-o", "--output", "--report", metavar="DIR", help="Write a report here.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier report.")
@json_option
def eval(**arguments: Any) -> None:
    """Measure quality, recall, cache and speed, beside a baseline."""
    call("eval", **arguments)


@main.command()
@click.argument("model", required=False)
@click.option("--recipe", metavar="FILE", help="The points to try.  [default: from the model's shape]")
@click.option("--max-kl", type=float, metavar="KL", help="Choose the smallest cache within this.")
@click.option("--max-cache", metavar="SHARE", help="Choose the least KL within this, as 25%.")
@click.option("--context", type=int, metavar="L", help="At which caches are compared.  [default: up to 8192]")
@engine_option
@click.option("--fp8/--no-fp8", default=True, help="Score each with an FP8 cache too.  [default: fp8]")
@text_options("Text to fit and train on: {}.  [default: the model writes its own]", "each stage's")
@target_option
@click.option("--tokens", metavar="N", help="Tokens to fit on.  [default: 64k]")
@tune_option
@click.option("--uptrain-tokens", metavar="N", help="Also distil every point on this many.")
@seed_option
@click.option("--eval-data", metavar="DATA", help="Text to score.  [default: what the fits leave of --data]")
@exam_options
@click.option("--keep-models", metavar="DIR", help="Keep each point here.  [default: delete it once scored]")
@compute_options()
@output_options
@json_option
def sweep(**arguments: Any) -> None:
    """Try several conversions, and report quality against cache."""
    call("sweep", **arguments)


@main.command()
@click.argument("model")
@click.option("--gguf", is_flag=True, help="Write a file for llama.cpp.")
@click.option("--quant", metavar="TYPE", help="Of that file, as Q4_K_M.  [default: the model's dtype]")
@click.option("--llama-cpp", metavar="DIR", help="A built clone.  [default: $LLAMA_CPP, then the PATH]")
@device_option
@trust_option
@folder_options
@json_option
def export(**arguments: Any) -> None:
    """Rewrite a model as a stock architecture, or as GGUF."""
    call("export", **arguments)


@main.command()
@click.argument("model")
@click.argument("repo_id")
@private_option
@click.option("--revision", metavar="BRANCH", help="Made if it is new.  [default: main]")
@click.option("--dry-run", is_flag=True, help="Only list what would be sent and deleted.")
@json_option
def push(**arguments: Any) -> None:
    """Send an output to the Hugging Face Hub, in one commit."""
    call("push", **arguments)


@main.command()
@click.argument("recipe")
@click.argument("model", required=False)
@method_options
@linear_options
@latent_options
@text_options("Text to fit and train on, or to score if the recipe does neither: {}.", "each stage's")
@target_option
@click.option("--tokens", metavar="N", help="Tokens to train on, or if the recipe does not train, to fit on.")
@budget_options
@click.option("--eval-data", metavar="DATA", help="Text to score.  [default: the Python manual]")
@windows_option
@click.option("--repo-id", metavar="OWNER/NAME", help="End by pushing the result to this repo.")
@private_option
@compute_options()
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
