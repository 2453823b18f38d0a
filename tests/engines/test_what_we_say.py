"""What is said of the engines, checked without them."""

import json
import shlex
from pathlib import Path

import pytest

import surgery
from surgery.architecture.model import Architecture
from surgery.common.units import parse_bytes
from surgery.conversion.planning import checked_request
from surgery.engines.base import Serving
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
    (serve,) = (shlex.split(command, comments=True) for command in result.serve["vllm"])
    assert serve[:5] == ["vllm", "serve", str(out), "--max-model-len", "64"] and "--model-impl" in serve
    (line,) = surgery.export(out).serve["vllm"]
    serve = shlex.split(line, comments=True)
    assert serve[3:] == ["--max-model-len", "64", "--dtype", "bfloat16"] and "before the export" in line
    assert "vllm serve MODEL --max-model-len 64" in Path(serve[2], "README.md").read_text("utf-8")
    assert "llama-server -m MODEL-gguf/MODEL-F32.gguf" in (out / "README.md").read_text("utf-8")
    assert result.after.engine_cache_bytes / result.before.engine_cache_bytes == (64 + 32) / 128


def test_inspect_counts_the_sequences_that_fit(llama):
    found = surgery.inspect(llama, gpu_memory="1MiB")
    weights = 4 * tiny.load(llama).num_parameters()
    assert found.current.sequences_that_fit == int((2**20 - weights) / found.current.cache_bytes) > 0
    assert found.options[-1].sequences_that_fit >= 4 * found.current.sequences_that_fit
    assert parse_bytes("80G") == parse_bytes("80 GB") == 80 * 2**30


EIGHT_B = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32}
EIGHT_B |= {
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 2**17,
    "dtype": "bfloat16",
    "vocab_size": 128_256,
}


def on_paper(**changes):
    (folder := Path("paper")).mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(EIGHT_B | changes))
    return folder


def test_inspect_plans_budgets_and_rounded_caches_from_the_config_alone():
    def fitting(**changes):
        found = surgery.inspect(on_paper(**changes), engine="vllm", gpu_memory="80G", context="32k")
        return {(each.max_cache, each.cache_dtype): each.sequences_that_fit for each in found.on_paper}

    fit = fitting()
    assert fit[None, None] == 16 and fit[None, "fp8"] == 32 and len(fit) == 12
    assert 64 <= fit[0.25, None] <= 70 and fit[0.25, "fp8"] >= 2 * fit[0.25, None]
    assert fitting(quantization_config={"quant_method": "fp8"})[None, None] == 17


def command(engine, config=None, **settings):
    request = checked_request(
        Architecture.read("model", EIGHT_B | (config or {})),
        ConvertSettings.build(settings | {"engine": engine}),
    )
    cache = request.settings.cache
    return request.engine.commands(request.converted, "model", Serving(8192, cache and cache.name))[-1]


@pytest.mark.parametrize(
    ("engine", "config", "settings", "words"),
    [
        (
            "vllm",
            {"dtype": "float16"},
            {"window_layers": "0"},
            "--dtype bfloat16 --max-num-batched-tokens 2048",
        ),
        ("vllm", {}, {"window_layers": "0"}, "add --kv-cache-dtype int8_per_token_head"),
        ("vllm", {"num_attention_heads": 128}, {"window_layers": "0"}, "--attention-backend TRITON_ATTN"),
        ("vllm", {}, {"max_cache": 0.1, "cache_dtype": "q4_0"}, "--kv-cache-dtype int4_per_token_head"),
        ("llama.cpp", {}, {"max_cache": 0.5}, "-np 4 -c 32768 --ctx-checkpoints 0 --cache-ram 0"),
        ("llama.cpp", {}, {"max_cache": 0.3, "cache_dtype": "q8_0"}, "-ctk q8_0 -ctv q8_0"),
    ],
)
def test_a_command_has_the_flags_that_its_engine_needs(engine, config, settings, words):
    assert words in command(engine, config, **settings)


@pytest.mark.parametrize(
    ("engine", "config", "settings"),
    [
        ("vllm", {}, {"latent_dim": 512, "cache_dtype": "int8_per_token_head"}),
        ("llama.cpp", {}, {"latent_dim": 96, "cache_dtype": "q4_0"}),
        ("llama.cpp", {"head_dim": 80}, {"groups": 4, "method": "fit", "cache_dtype": "q8_0"}),
    ],
)
def test_a_cache_that_the_engine_cannot_keep_is_refused(engine, config, settings):
    with pytest.raises(surgery.SurgeryError, match="cannot keep this model's cache"):
        command(engine, config, **settings)


def test_a_dry_run_estimates_for_a_gpu_that_is_absent_and_invents_no_plan(llama, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    result = surgery.convert(llama, max_cache="60%", device="cuda", dry_run=True)
    assert result.estimate.device == "cuda" and result.estimate.seconds > 0 and not result.after.layers
