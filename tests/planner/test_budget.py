import re
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from click.testing import CliRunner
from surgery.planner.costs import Cost
from surgery.planner.rounds import Loss, Rounds
from transformers import AutoModelForCausalLM

import surgery
from surgery.cli import main
from surgery.conversion.warnings import RUINED
from surgery.errors import SurgeryError
from surgery.inference.decoding import measure_size
from surgery.planner import choice
from surgery.planner.allocation import Costs
from surgery.planner.menu import Menu
from tests import tiny

FIT = {"tokens": 512, "seq_len": 32, "dtype": "float32", "device": "cpu", "tune": False}
PLAIN = {"attention_bias": False, "mlp_bias": False, "num_hidden_layers": 4, "max_position_embeddings": 128}


@pytest.fixture
def model(tmp_path):
    return tiny.save(tiny.build("llama", **PLAIN), tmp_path / "model")


@pytest.fixture
def planned(model, text, out):
    return lambda output=out, **settings: surgery.convert(model, **FIT | settings, data=text, output=output)


def live_share(folder, source, context=128):
    return measure_size(tiny.load(folder)).at(context) / measure_size(tiny.load(source)).at(context)


def test_a_budget_gives_a_model_a_verdict_and_a_recipe_that_makes_it_again(planned, model, out, tmp_path):
    result = planned(max_cache="30%")
    assert 0.2 < result.plan.cache_share <= 0.3
    assert live_share(out, model) == pytest.approx(result.plan.cache_share, abs=0.01)
    assert result.evaluation.quick and result.evaluation.verdict
    assert sum(each.chosen for each in result.plan.tried) == 1
    card = (out / "README.md").read_text()
    assert "--max-cache 0.3" in card and "Verdict" in card
    assert all(f"`{each.shape}`" in card for each in result.plan.layers)

    surgery.run(out / "plan.yaml", output=tmp_path / "again", dtype="float32", device="cpu")
    torch.testing.assert_close(tiny.tensors(tmp_path / "again"), tiny.tensors(out), atol=0, rtol=0)

    recipe = yaml.safe_load((out / "plan.yaml").read_text())
    recipe["stages"] = [
        {"convert": recipe["stages"][0]["convert"] | {"layers": {1: "heads 1", "2-3": "window 8"}}}
    ]
    (tmp_path / "edited.yaml").write_text(yaml.safe_dump(recipe))
    after = surgery.run(tmp_path / "edited.yaml", output=tmp_path / "edited").conversion.after
    assert (after.kv_heads_by_layer, after.windows) == ([4, 1, 4, 4], [None, None, 8, 8])


def test_the_layer_that_matters_keeps_its_cache(planned, model):
    def quieten(tensors):
        return {n: t * (1e-3 if "o_proj" in n and ".2." not in n else 1) for n, t in tensors.items()}

    tiny.edit_tensors(model, quieten)
    shares = [each.cache_share for each in planned(max_cache=0.36).plan.layers]
    assert shares.pop(2) == 1
    assert max(shares) < 0.3


def test_another_budget_or_a_resumed_run_measures_nothing_again(planned, tmp_path, monkeypatch):
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(choice, "run_plans", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        planned(max_cache="16KiB")
    monkeypatch.setattr(Rounds, "_pass", lambda *_: pytest.fail("measured again"))
    in_bytes = planned(max_cache="16KiB", resume=True).plan
    half = planned(tmp_path / "half", max_cache="50%").plan
    assert in_bytes.cache_bytes <= 16 * 1024 < half.cache_bytes


def test_only_the_windows_that_a_budget_could_use_are_run(planned, model, tmp_path, monkeypatch):
    def quieten(tensors):
        return {n: t * (1e-3 if "o_proj" in n and ".3." not in n else 1) for n, t in tensors.items()}

    def most_run(budget):
        sizes = []
        monkeypatch.setattr(Rounds, "run", lambda *given: sizes.append(len(given[3])) or run(*given))
        shapes = planned(tmp_path / budget, max_cache=budget).plan.entries.values()
        assert sum(shape.startswith("window") for shape in shapes) <= max(sizes)
        return max(sizes)

    run = Rounds.run
    tiny.edit_tensors(model, quieten)
    assert most_run("90%") < most_run("7%") == 3


@pytest.mark.parametrize(
    ("narrow_loss", "contending", "windows"), [(0.0, 1e9, 0), (1.0, 1e9, 3), (1.0, 1, 3)]
)
def test_more_windows_are_run_when_narrow_layers_lose_more_than_estimated(
    narrow_loss, contending, windows, planned, monkeypatch
):
    def estimates(trials):
        menu, layers = trials.menu, range(4)
        local = {n: {menu.local[0].entry: Cost(0.01 * n)} for n in layers}
        narrow = {n: {e.entry: Cost(0.1 / e.shape.cached_numbers) for e in menu.narrow} for n in layers}
        yield Costs([0, 1, 2], 2, local | {2: {menu.local[0].entry: Cost(RUINED)}}, narrow)
        yield Costs([0, 1, 2], 3, local, narrow)

    def loss(entries):
        kls = (0.01 if entry.startswith("window") else narrow_loss for entry in entries.values())
        return Loss(sum(kls), 0, 0, 0)

    monkeypatch.setattr(choice, "CONTENDING", contending)
    monkeypatch.setattr(choice, "measure_costs", estimates)
    monkeypatch.setattr(choice, "run_plans", lambda _, runs: [loss(entries) for entries, _ in runs])
    plan = planned(max_cache="45%").plan
    assert sum(each.startswith("window") for each in plan.entries.values()) == windows
    assert all(each.cost < RUINED for each in plan.layers)


def test_a_plan_that_is_far_behind_by_its_estimate_is_not_run(planned, tmp_path, monkeypatch):
    def names_run(factor):
        monkeypatch.setattr(choice, "CONTENDING", factor)
        plan = planned(tmp_path / str(factor), max_cache="25%").plan
        return [each.name for each in plan.tried]

    (only,), every = names_run(1), names_run(1e9)
    assert only == every[0] and len(every) > 1


def test_a_plan_made_on_less_than_the_context_says_so(planned, monkeypatch):
    monkeypatch.setattr("surgery.text.spec.SHORTEST_SEARCH", 96)
    warnings = planned(max_cache="50%", tokens=384).warnings
    assert any("chosen on 96 tokens, and may lose more at 128" in each for each in warnings)


def test_a_limit_on_kl_gives_the_smallest_plan_that_ran_within_it(planned, tmp_path):
    loose, tight = (planned(tmp_path / str(limit), max_kl=limit).plan for limit in (0.2, 0.02))
    assert loose.cache_share < tight.cache_share < 1
    chosen = next(each for each in tight.tried if each.chosen)
    assert chosen.kl <= 0.02
    assert all(
        each.kl > 0.02
        for each in tight.tried
        if each.cache_share < chosen.cache_share and "alone" not in each.name
    )
    with pytest.raises(SurgeryError, match=r"No plan .* within a KL of 1e-12"):
        planned(max_kl=1e-12)


def test_a_rounded_cache_that_loses_less_is_named_first(model, text, out):
    flags = ["--max-cache", "50%", "--tokens", "512", "--seq-len", "32", "--no-tune", "--data"]
    result = CliRunner().invoke(main, ["convert", str(model), *flags, str(text), "-o", str(out)])
    assert result.exit_code == 0, result.output
    assert result.stdout.startswith("With no conversion, the source's 8-bit cache")
    assert all(words in result.stdout for words in ("Estimated loss", "Chosen", "Verdict at 128 tokens"))


def test_for_an_engine_the_plan_exports_and_says_what_that_cost(planned, out, monkeypatch):
    monkeypatch.setattr(Menu, "mixable", [])
    monkeypatch.setattr("surgery.engines.vllm.WINDOW_FAMILIES", ())
    result = planned(max_cache="45%", engine="vllm")
    assert (
        result.after.engine_cache_bytes == result.plan.cache_bytes <= 0.45 * result.before.engine_cache_bytes
    )
    (command,) = result.serve["vllm"]
    served = command.split()[2]
    torch.testing.assert_close(
        tiny.logits(AutoModelForCausalLM.from_pretrained(served, trust_remote_code=False)),
        tiny.logits(tiny.load(out)),
        atol=1e-3,
        rtol=0,
    )
    assert any("Keeping to what vllm serves" in note for note in result.plan.notes)


def test_for_vllm_the_layers_may_differ_and_the_shapes_are_not_measured_again(planned, tmp_path, monkeypatch):
    planned(tmp_path / "free", max_cache="30%")
    monkeypatch.setattr(Rounds, "alone", None)
    result = planned(max_cache="70%", engine="vllm")
    assert (
        result.after.engine_cache_bytes == result.plan.cache_bytes <= 0.7 * result.before.engine_cache_bytes
    )
    assert len({each.shape.partition("heads")[2] for each in result.plan.layers}) > 1
    assert "--model-impl transformers" in result.serve["vllm"][0] and not result.exported
    assert all(
        re.fullmatch(r"unchanged|heads \d|window \d+ constant.*", each)
        for each in result.plan.entries.values()
    )


def test_for_vllm_a_family_whose_windows_it_does_not_serve_gets_fewer_heads(text, out):
    source = tiny.save(tiny.build("gpt2"), "gpt2")
    result = surgery.convert(source, max_cache="60%", engine="vllm", **FIT, data=text, output=out)
    assert result.plan.cache_share <= 0.6 and result.serve["vllm"]
    assert {each.split()[0] for each in result.plan.entries.values()} <= {"heads", "unchanged"}


def test_without_llama_cpp_the_model_is_kept_and_the_export_is_left_to_do(planned, out, monkeypatch):
    monkeypatch.delenv("LLAMA_CPP", raising=False)
    monkeypatch.setenv("PATH", "")
    result = planned(max_cache="60%", engine="llama.cpp")
    assert result.evaluation.verdict and not result.exported and (out / "config.json").exists()
    assert any("was not exported" in each and "llama.cpp" in each for each in result.warnings)
    assert result.serve["llama.cpp"][0].startswith("surgery export")


def test_a_rounded_cache_on_top_counts_in_the_budget_and_the_verdict(planned, model, out):
    result = planned(max_cache="15%", cache_dtype="q4_0", tune=True)
    assert 0.3 < live_share(out, model) < 0.15 * 64 / 18 + 0.01
    assert result.evaluation.cache_bits == 4
    assert result.evaluation.cache_share == pytest.approx(result.plan.cache_share, abs=0.01)
    assert "cache in 4 bits" in (out / "README.md").read_text()


def test_tuning_for_a_rounded_cache_undoes_outlying_keys(planned, model, out):
    def outlying(tensors):
        scale = torch.tensor([30.0, 1, 1, 1] * 8)[:, None]
        return {
            n: t * scale if "k_proj" in n else t / scale if "q_proj" in n else t for n, t in tensors.items()
        }

    def error(folder):
        loaded = tiny.load(folder)
        with tiny.rounding(loaded, 4):
            return (tiny.logits(loaded) - tiny.logits(model)).square().mean()

    tiny.edit_tensors(model, outlying)
    planned(layers="0: unchanged", cache_dtype="q4_0")
    assert error(out) < error(model) / 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_cache": "0.5%"}, r"smallest plan .* Raise --max-cache"),
        ({"max_cache": "120%"}, "share below 100%"),
        ({"max_cache": "25%", "groups": 2}, "does not go with --groups"),
        ({"max_cache": "25%", "max_kl": 0.1}, "only one of"),
        ({"groups": 2, "cache_dtype": "fp8"}, "--cache-dtype tunes"),
        ({"layers": "9: heads 1"}, "no layer 9"),
        ({"layers": "0: heads 3"}, "cannot keep 3 K/V heads"),
        ({"layers": "0: windw 8"}, r"not a shape. Write one of: unchanged, heads G"),
        ({"layers": "0: linear; 0-1: heads 1"}, "layer 0 is named twice"),
        ({"layers": "window 8"}, "indices and a shape"),
        ({"layers": "0: heads 1", "engine": "llama.cpp"}, "cache different sizes"),
    ],
)
def test_refusals_come_from_the_config(model, out, settings, message):
    (model / "model.safetensors").unlink()
    with pytest.raises(SurgeryError, match=message):
        surgery.convert(model, **settings, output=out)
    assert not out.exists()


def test_a_dry_run_counts_the_planning(planned, out):
    with_plan, given = planned(max_cache="25%", dry_run=True), planned(layers="0: heads 1", dry_run=True)
    assert with_plan.after.cache_bytes <= with_plan.before.cache_bytes / 4
    assert with_plan.estimate.seconds > given.estimate.seconds
    assert not out.exists()


def test_every_family_is_planned(source, text, out):
    result = surgery.convert(source, max_cache="50%", **FIT, data=text, output=out)
    assert result.after.cache_bytes <= result.before.cache_bytes / 2
    assert result.evaluation.kl < 1


def test_a_sweep_shows_planned_points_at_their_real_size_and_skips_needless_ones(model, text, out):
    names = [
        p.name for p in surgery.sweep(model, max_cache="20%", fp8=False, dry_run=True, output=out).points
    ]
    assert {"plan 20%", "plan 12.5%"} <= set(names)
    assert not [name for name in names if "mean" in name or "50%" in name]

    (recipe := out.with_name("sweep.yaml")).write_text("grid: {max_cache: [0.5, 0.25]}")
    kept = out.with_name("kept")
    sweep = surgery.sweep(
        model, recipe=recipe, data=text, quick=True, fp8=False, keep_models=kept, output=out, **FIT
    )
    for point, folder in zip(sweep.points, ("model-plan-50", "model-plan-25"), strict=True):
        assert point.cache_share == pytest.approx(live_share(kept / folder, model), abs=0.01)


def test_a_budget_in_bytes_holds_for_a_float32_model_as_it_loads(planned, out):
    planned(max_cache="40K")
    assert 20 * 1024 < measure_size(tiny.load(out)).at(128) <= 40 * 1024


def test_measurements_in_another_dtype_are_not_reused(planned):
    planned("first", max_cache="30%", dtype="bfloat16")
    second = planned("second", max_cache="30%").plan.tried
    shutil.rmtree("cache")
    assert planned("fresh", max_cache="30%").plan.tried == second


def test_the_serve_command_turns_on_the_cache_that_the_budget_counted_on(planned, out):
    result = planned(max_cache="20%", cache_dtype="fp8", engine="vllm")
    lines = [*result.serve["vllm"], *(out / "README.md").read_text().splitlines()]
    served = [line for line in lines if line.startswith("vllm serve")]
    assert len(served) == 2 and all(
        line.endswith(" --kv-cache-dtype fp8") and "#" not in line for line in served
    )


def test_only_the_export_of_the_output_that_is_replaced_is_replaced(text, out):
    source, job = tiny.save(tiny.build("gpt_neox"), "source"), FIT | {"data": text, "engine": "vllm"}
    surgery.convert(source, max_cache="55%", output=out, **job)
    first = tiny.contents(Path("out-stock"))
    surgery.convert(source, max_cache="30%", output=out, overwrite=True, **job)
    assert (second := tiny.contents(Path("out-stock"))) != first
    shutil.rmtree(out)
    with pytest.raises(surgery.SurgeryError, match="out-stock, which was not made from"):
        surgery.convert(source, max_cache="55%", output=out, overwrite=True, **job)
    assert tiny.contents(Path("out-stock")) == second and not out.exists()


def test_a_plan_cannot_widen_a_familys_own_window():
    source = tiny.save(tiny.build("gemma2"), "source")
    with pytest.raises(surgery.SurgeryError, match="window of 8 already"):
        surgery.convert(source, layers="0: window 32")
