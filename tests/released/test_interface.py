"""Every flag, argument and JSON key of a released version is still there, with its meaning."""

import dataclasses
import inspect
import json
import typing
from pathlib import Path

import click
import pytest

import surgery
from surgery.cli import main

RELEASED = json.loads((Path(__file__).parents[1] / "frozen/interface.json").read_text())


@pytest.mark.parametrize("verb", RELEASED)
def test_flags(verb):
    command, flags = main.commands[verb], {}
    for option in command.get_params(click.Context(command)):
        for name in option.opts + option.secondary_opts:
            takes = list(getattr(option.type, "choices", [])) or option.type.name
            switch = {"takes": "nothing", "sets": name in option.opts}
            flags[name] = {"argument": option.name} | (
                switch if getattr(option, "is_flag", False) else {"takes": takes}
            )
    for name, released in RELEASED[verb]["flags"].items():
        widened = released["argument"] == "context"  # it takes 8k too, as well as any integer
        assert flags.get(name) == released | ({"takes": "text"} if widened else {}), name


@pytest.mark.parametrize("verb", RELEASED)
def test_arguments(verb):
    arguments = {
        name: {
            "positional": each.kind != each.KEYWORD_ONLY,
            "default": "required" if each.default is each.empty else each.default,
        }
        for name, each in inspect.signature(getattr(surgery, verb)).parameters.items()
    }
    released = RELEASED[verb]["arguments"]
    assert {name: arguments.get(name) for name in released} == released
    assert all(each["default"] != "required" for name, each in arguments.items() if name not in released)
    positional = [name for name in released if released[name]["positional"]]
    assert list(arguments)[: len(positional)] == positional


def json_keys(kind):
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        for field in dataclasses.fields(kind):
            yield field.name
            yield from (f"{field.name}.{key}" for key in json_keys(hints[field.name]))
    for inner in typing.get_args(kind):
        yield from json_keys(inner)


@pytest.mark.parametrize("verb", RELEASED)
def test_json_keys(verb):
    result = typing.get_type_hints(getattr(surgery, verb))["return"]
    assert set(RELEASED[verb]["json_keys"]) <= set(json_keys(result))
