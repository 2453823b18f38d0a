"""Every verb and method, on a device that is not the CPU."""

import os

import pytest
import torch

import surgery
from surgery.inference import activations
from tests import tiny
from tests.devices import pretend

pytestmark = pytest.mark.skipif("PRETEND_LIBRARY" not in os.environ, reason="`make test-pretend` builds it")
TEXT = {"tokens": 256, "seq_len": 32}
THERE = {"device": pretend.NAME}
PLAIN = {"attention_bias": False, "mlp_bias": False}
METHODS = {
    "fit": {"groups": 2, "method": "fit"},
    "latent": {"latent_dim": 12, "rope_dim": 4, "latent_norm": True},
    "linear": {"linear_layers": "50%", "key_dim": 4},
    "window": {"window_layers": "50%", "window": 4},
    "sink logit": {"window_layers": "50%", "window": 4, "sink": "logit"},
    "constant sink": {"window_layers": "50%", "window": 4, "sink": "constant", "groups": 2},
    "budget": {"max_cache": "12%", "cache_dtype": "q4_0", "engine": "transformers"},
}


@pytest.fixture(scope="module", autouse=True)
def _registered():
    pretend.register(os.environ["PRETEND_LIBRARY"])


@pytest.fixture(params=["as CUDA", "as MPS"])
def rules(request, monkeypatch):
    if request.param == "as MPS":
        monkeypatch.setattr("surgery.common.runtime.WITHOUT_FLOAT64", (pretend.NAME,))
    monkeypatch.setattr("surgery.calibration.offsets.LEAST_KL", 0)  # so that they are run too
    with pretend.Rules(float64=request.param == "as CUDA") as active:
        yield active
    assert active.operations


@pytest.fixture
def model(tmp_path):
    return tiny.save(tiny.build("llama", **PLAIN), tmp_path / "model", chat=True)


def test_a_fit_moves_little_more_than_its_checkpoint_and_a_dry_run_counts_it(text, tmp_path, monkeypatch):
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 3}
    source = tiny.save(tiny.build("llama", **PLAIN, **sizes).bfloat16(), tmp_path / "wide")
    checkpoint = (source / "model.safetensors").stat().st_size

    def moved(**more):
        settings = {"groups": 2, "method": "fit", "data": text, "overwrite": True} | TEXT | THERE | more
        with pretend.Rules() as rules:
            surgery.convert(source, **settings)
        return rules.moved_bytes, surgery.convert(source, **settings, dry_run=True).estimate.transfer_bytes

    (layer_pass, predicted), (tuned, predicted_tuned) = moved(tune=False), moved()
    print(
        f"The layer pass moved {layer_pass / checkpoint:.2f} checkpoints, and with tuning "
        f"{tuned / checkpoint:.2f}."
    )
    assert layer_pass <= 3 * checkpoint
    assert predicted == pytest.approx(layer_pass, rel=0.35)
    assert predicted_tuned == pytest.approx(tuned, rel=0.35)

    monkeypatch.setattr(activations, "ACTIVATION_SHARE_OF_DEVICE", 0)
    spilled, predicted = moved(tune=False)
    assert spilled > 3 * checkpoint
    assert predicted == pytest.approx(spilled, rel=0.35)


def test_the_rules_catch_faults(rules):
    there = torch.ones(2, 2, device=pretend.NAME)
    with pytest.raises(RuntimeError, match="two devices"):
        there @ torch.ones(2, 2)
    with pytest.raises(RuntimeError, match="generator"):
        torch.randn(2, device=pretend.NAME, generator=torch.Generator())
    if not rules.float64:
        with pytest.raises(TypeError, match="float64"):
            there.double()


# CUDA differs only in solving on the device, so fewer methods run as it.
RUNS = [("as MPS", method) for method in METHODS] + [
    ("as CUDA", method) for method in ("fit", "latent", "linear")
]


@pytest.mark.parametrize(("rules", "method"), RUNS, indirect=["rules"])
def test_a_method_gives_what_it_does_on_the_cpu(model, text, method, rules):
    settings = METHODS[method] | TEXT | {"data": text, "dtype": "float32"}
    on_cpu, there = (
        surgery.convert(model, **settings, device=name, output=name) for name in ("cpu", pretend.NAME)
    )
    assert there.calibration.kl == pytest.approx(on_cpu.calibration.kl, rel=0.1)


@pytest.mark.parametrize("rules", ["as MPS"], indirect=True)  # the stricter
@pytest.mark.parametrize("method", METHODS)
def test_its_output_is_trained_judged_and_exported(model, text, method, rules):
    made = surgery.convert(model, **METHODS[method] | TEXT, **THERE, dtype="bfloat16", output="made")
    trained = surgery.uptrain("made", data=text, **TEXT, **THERE, dtype="bfloat16", output="trained")
    assert trained.training.after.kl < 2 * trained.training.before.kl
    scoring = {
        "windows": 1,
        "prompt": "a",
        "dtype": "float32",
        "quick": method != "window",
        "chat": method == "window",
    }
    ours, theirs = (
        surgery.eval("trained", baseline=model, **scoring, device=name) for name in (pretend.NAME, "cpu")
    )
    assert ours.kl == pytest.approx(theirs.kl, rel=1e-3)
    if made.export and made.export.model_type:
        assert surgery.export("trained", **THERE).gaps


@pytest.mark.parametrize("rules", ["as MPS"], indirect=True)
@pytest.mark.parametrize(
    "family", ["gpt2", "gemma3_text", "qwen3_moe", "gpt_oss", "glm4", "qwen3_5_text", "llava"]
)
def test_other_families(family, text, tmp_path, rules):
    source = tiny.save(tiny.build(family), tmp_path / "source")
    surgery.convert(source, groups=2, method="fit", data=text, **TEXT, **THERE, output="fit")
    surgery.uptrain(
        "fit", data=text, train="lora", gradient_checkpointing=True, **TEXT, **THERE, output="trained"
    )
    assert surgery.eval("trained", baseline=source, quick=True, windows=1, recall=False, **THERE).kl < 1


@pytest.mark.parametrize("rules", ["as MPS"], indirect=True)
def test_the_default_text_is_written_fitted_on_and_distilled_on(rules):
    source = tiny.save(tiny.build("llama", max_position_embeddings=1024), "roomy", chat=True)
    settings = METHODS["fit"] | {"tokens": 3072, "seq_len": 256, "dtype": "float32"}
    there, on_cpu = (
        surgery.convert(source, **settings, device=name, output=name).calibration
        for name in (pretend.NAME, "cpu")
    )
    assert there.tuning.steps == 6  # half as many sequences as the fit's, so these are new ones
    assert there.kl == pytest.approx(on_cpu.kl, rel=0.1)


@pytest.mark.parametrize("rules", ["as MPS"], indirect=True)
def test_a_recipe_and_a_sweep(model, text, rules, tmp_path):
    brief = {"quick": True, "chat": False, "data": text} | TEXT | THERE
    assert surgery.run("gqa-fit", model, **brief).evaluations[0].device.startswith(pretend.NAME)
    (tmp_path / "sweep.yaml").write_text("points: [{groups: 1}]")
    assert [point.error for point in surgery.sweep(model, recipe="sweep.yaml", **brief).points] == [None] * 3
