"""What is said of the engines, checked without them."""

import shlex
from pathlib import Path

import pytest

import surgery
from surgery.architecture.model import Architecture
from surgery.cli import main
from surgery.common.units import parse_bytes
from surgery.conversion.planning import checked_request
from surgery.engines.registry import ENGINES
from surgery.plans.request import resolve
from surgery.settings.convert import ConvertSettings
from tests import tiny
from tests.engines import routes


@pytest.mark.parametrize("engine", routes.BOTH)
def test_the_forms_that_are_called_tested_are_those_of_the_engine_tests(engine):
    forms = set()
    for family, changes, settings, _ in map(routes.ROUTES.get, routes.names(engine)):
        config = tiny.build(family, **changes | {"vocab_size": 8}).config.to_dict()
        model = checked_request(
            Architecture.read(family, config), ConvertSettings.build(settings | {"engine": engine})
        )
        forms.add(ENGINES[engine].require(model.converted))
    assert forms == set(ENGINES[engine].tested_forms)


def test_any_other_is_marked(tmp_path):
    result = surgery.convert(tiny.save(tiny.build("gemma"), "gemma"), groups=2, engine="vllm", dry_run=True)
    assert any("read from its source" in warning for warning in result.warnings)


@pytest.mark.parametrize(("asked", "taken"), [(12, 11), (16, 16), (17, 16), (19, 16), (20, 20), (22, 22)])
def test_for_vllm_no_layer_is_windowed_that_its_padding_would_waste(asked, taken):
    source = Architecture.read(
        "deep", {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 32}
    )
    settings = ConvertSettings.build({"window_layers": f"{100 * asked / 32}%", "engine": "vllm"})
    shapes = checked_request(source, settings).converted.shapes
    assert sum(shape.sliding_window == 256 for shape in shapes) <= taken
    wanted = resolve(
        source, ConvertSettings.build({"window_layers": f"0-{asked - 1}", "sink": "logit"})
    ).converted
    assert ENGINES["vllm"].cache_bytes(shapes, 8192) <= ENGINES["vllm"].cache_bytes(wanted.shapes, 8192)
    assert (shapes.count(shapes[-1]) == asked) == (asked in (16, 20, 22))


def test_the_run_and_the_card_give_commands_that_serve_it(llama, text, out):
    result = surgery.convert(
        llama, window_layers="0", window=4, engine="vllm", data=text, tokens=256, output=out
    )
    export, serve = (shlex.split(command, comments=True) for command in result.serve["vllm"])
    main(export[1:], standalone_mode=False)
    assert serve == ["vllm", "serve", f"{out}-stock", "--max-model-len", "64"]
    assert "vllm serve MODEL --max-model-len 64" in Path(serve[2], "README.md").read_text("utf-8")
    assert "llama-server -m MODEL-gguf/MODEL-F32.gguf" in (out / "README.md").read_text("utf-8")
    assert result.after.engine_cache_bytes / result.before.engine_cache_bytes == (64 + 32) / 128


def test_inspect_counts_the_sequences_that_fit(llama):
    found = surgery.inspect(llama, gpu_memory="1MiB")
    weights = 4 * tiny.load(llama).num_parameters()
    assert found.current.sequences_that_fit == int((0.9 * 2**20 - weights) / found.current.cache_bytes) > 0
    assert found.options[-1].sequences_that_fit >= 4 * found.current.sequences_that_fit
    assert parse_bytes("80G") == parse_bytes("80 GB") == 80 * 2**30
