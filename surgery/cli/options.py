"""Each command's options, made from its function's signature and the settings' own `Flag`s."""

import inspect
from collections.abc import Iterator, Mapping
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

import click

import surgery
from surgery.settings.base import Flag, flag_name
from surgery.settings.convert import ConvertSettings
from surgery.settings.fields import data_flag, seq_len_flag
from surgery.settings.measuring import EvalSettings, SweepSettings
from surgery.settings.recipe import PASSED_SETTINGS, STAGE_SETTINGS, VERB_SETTINGS

# The first class that has a key describes it.
PASSING_VERBS = {"sweep": (SweepSettings, ConvertSettings, EvalSettings), "run": STAGE_SETTINGS}
# Arguments that no recipe holds.
NOT_SETTINGS = {
    "output": Flag("The folder to write.", "DIR", "MODEL, followed by what was done to it", ("-o",)),
    "overwrite": Flag("Replace an earlier output, and discard saved work that does not suit this command."),
    "resume": Flag("Go on from saved work even on another device or in another dtype."),
    "dry_run": Flag("Only estimate the download, disk, memory and time."),
    "trust_remote_code": Flag("Let a checkpoint's own tokenizer code run, and in eval its model's."),
}
# Flags that mean something else, or exist only, in one command.
BY_COMMAND = {
    "eval": {
        "output": Flag("Write a report here.", "DIR", aliases=("-o", "--report")),
        "overwrite": Flag("Replace an earlier report."),
    },
    "sweep": {
        "recipe": Flag("The points to try.", "FILE", "from the model's shape"),
        "data": data_flag("fit and train on", "the model generates its own"),
        "eval_data": data_flag("score", "what the fits leave of --data"),
        "uptrain_tokens": Flag("Also distil every point on this many tokens.", "N"),
        "seq_len": seq_len_flag("each stage's"),
    },
    "push": {"dry_run": Flag("Only list what would be sent and deleted.")},
    "run": {
        "max_kl": Flag("The most KL on the worst kind of text: for eval, and for a plan that has one.", "KL"),
        "data": data_flag("fit and train on, or to score if the recipe does neither", "each stage's"),
        "eval_data": data_flag("score", "the built-in texts"),
        "tokens": Flag("Tokens to train on, or if the recipe does not train, to fit on.", "N"),
        "seq_len": seq_len_flag("each stage's"),
    },
}


def parameters(verb: str) -> Iterator[click.Parameter]:
    """Every option defaults to None, so that the function's default, or a recipe's value, applies."""
    for name, argument in inspect.signature(getattr(surgery, verb)).parameters.items():
        if argument.kind == argument.VAR_KEYWORD:
            yield from (_option(_passed(key), *_declaration(verb, key)) for key in PASSED_SETTINGS[verb])
        elif argument.kind == argument.KEYWORD_ONLY:
            yield _option(argument, *_declaration(verb, name))
        else:
            yield click.Argument([name], required=argument.default is argument.empty)
    yield click.Option(
        ["--json", "json_wanted"], is_flag=True, help="Print one JSON object and nothing else."
    )


def _passed(name: str) -> inspect.Parameter:
    """A setting that is passed on has the type of its own verb's argument, and no default."""
    verbs = (
        inspect.signature(getattr(surgery, verb)).parameters
        for verb in ("convert", "uptrain", "eval", "push")
    )
    annotation = next(
        (each[name].annotation for each in verbs if name in each), bool if name == "fp8" else str
    )
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _declaration(verb: str, name: str) -> tuple[Flag, Any]:
    """The flag, and the setting's default."""
    if flag := (NOT_SETTINGS | BY_COMMAND.get(verb, {})).get(name):
        return flag, None
    kinds = PASSING_VERBS.get(verb) or [VERB_SETTINGS[verb]]
    owner = next(settings for settings in kinds if name in settings.model_fields)
    return owner.flag(name), owner.model_fields[name].default


def _option(argument: inspect.Parameter, flag: Flag, default: Any) -> click.Option:
    annotation, name = argument.annotation, flag_name(argument.name)
    types = set(get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation])
    types.discard(type(None))
    how: dict[str, Any] = {"metavar": flag.metavar, "default": None}
    if types == {bool}:
        how["is_flag"], default = True, "on" if default is True else None
        name += "" if argument.default is False else f"/--no-{name[2:]}"
    elif flag.repeats:
        how |= {"multiple": True, "callback": lambda _context, _parameter, given: given or None}
    elif choices := [choice for each in types if get_origin(each) is Literal for choice in get_args(each)]:
        how["type"] = click.Choice(choices)
    elif str not in types and any(get_origin(each) is Mapping for each in types):
        how |= {"multiple": True, "callback": _by_part}
    elif types in ({int}, {float}):
        how["type"] = types.pop()
    shown = flag.default or default
    description = flag.help + ("" if shown is None else f"  [default: {shown}]")
    return click.Option([name, *flag.aliases, argument.name], help=description, **how)


def _by_part(_context: Any, _parameter: Any, given: tuple[str, ...] | None) -> dict[str, str] | None:
    pairs = (each.strip().rpartition("=") for several in given or () for each in several.split(","))
    return {part or "default": number for part, _, number in pairs} or None
