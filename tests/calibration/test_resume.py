import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from torch.testing import assert_close

import surgery
from surgery.calibration.layerwise import LayerwisePass
from tests import tiny

FIT = {"groups": 2, "method": "fit", "tokens": 2048, "dtype": "float32"}


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


@pytest.fixture
def interrupted(llama, text, out, monkeypatch):
    convert_layer = LayerwisePass.convert_layer

    def stop_at_layer_one(self, visit):
        if visit.layer == 1:
            raise KeyboardInterrupt
        return convert_layer(self, visit)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LayerwisePass, "convert_layer", stop_at_layer_one)
        surgery.convert(llama, data=text, output=out, **FIT)
    return {"model": llama, "data": text, "output": out, **FIT}


# The second layer's files are all written, but the state does not list them yet.
KILLED_WHILE_SAVING = """
import json, os, sys, torch, surgery, surgery.provenance.unfinished as saves
torch.set_num_threads(1)
write = saves.write_json
saves.write_json = lambda to, state: os.kill(os.getpid(), 9) if state["reports"][1:] else write(to, state)
surgery.convert(**json.loads(sys.argv[1]))
"""


@pytest.mark.exhaustive
def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(gpt2, text, out):
    arguments = {"model": str(gpt2), "data": str(text), "output": str(out), **FIT}
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, json.dumps(arguments)])
    assert killed.returncode == -signal.SIGKILL
    assert not out.exists()
    resumed = surgery.convert(**arguments, resume=True).calibration
    unbroken = surgery.convert(**arguments | {"output": "unbroken"}, resume=True).calibration
    assert (resumed.resumed_from_layer, unbroken.resumed_from_layer) == (1, 0)
    assert (resumed.layers, resumed.kl) == (unbroken.layers, unbroken.kl)
    assert weights(out) == weights("unbroken")
    assert not list(Path().glob(".*"))


def test_a_run_that_failed_while_writing_resumes_with_no_layer_left(llama, text, out, monkeypatch):
    def disk_full(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(surgery.SurgeryError, match="No space"):
        patch.setattr("surgery.conversion.stage.write_side_files", disk_full)
        surgery.convert(llama, data=text, output=out, **FIT)
    assert (
        surgery.convert(llama, data=text, output=out, resume=True, **FIT).calibration.resumed_from_layer == 2
    )


@pytest.mark.parametrize(
    ("change", "named"),
    [({"groups": 1}, r"groups \(was 2, is 1\)"), ({"seed": 5}, "seed"), ({"seq_len": 32}, "seq_len")],
)
def test_other_settings_are_refused_and_the_saved_layers_kept(interrupted, change, named):
    with pytest.raises(surgery.SurgeryError, match=named):
        surgery.convert(**interrupted | change, resume=True)
    assert surgery.convert(**interrupted, resume=True).calibration.resumed_from_layer == 1


def test_changed_text_or_weights_are_refused(interrupted, text, llama):
    text.write_text(tiny.prose(seed=1))
    tiny.edit_tensors(llama, lambda tensors: {name: 2 * tensor for name, tensor in tensors.items()})
    with pytest.raises(surgery.SurgeryError, match=r"differs in the model's weights .*; the text"):
        surgery.convert(**interrupted, resume=True)


@pytest.mark.parametrize("overwrite", [False, True])
def test_the_same_command_goes_on_from_its_saved_work(interrupted, overwrite):
    assert surgery.convert(**interrupted, overwrite=overwrite).calibration.resumed_from_layer == 1


@pytest.mark.parametrize("change", [{"groups": 1}, {"dtype": "bfloat16"}, {"method": "mean"}], ids=str)
def test_another_command_is_refused_until_overwrite(interrupted, change):
    saved = (Path(".out.resume") / "layer-0.safetensors").read_bytes()
    with pytest.raises(surgery.SurgeryError, match=r"--overwrite|--resume"):
        surgery.convert(**interrupted | change)
    assert (Path(".out.resume") / "layer-0.safetensors").read_bytes() == saved
    found = surgery.convert(**interrupted | change, overwrite=True).calibration
    assert not found or found.resumed_from_layer == 0


@pytest.mark.parametrize("pattern", ["layer-0.*", "text-*"])
def test_a_damaged_save_is_refused_and_overwrite_starts_again(interrupted, pattern):
    tiny.zero_the_end(next(Path(".out.resume").glob(pattern)))
    with pytest.raises(surgery.SurgeryError, match=r"damaged.*checksum"):
        surgery.convert(**interrupted)
    assert surgery.convert(**interrupted, overwrite=True).calibration.resumed_from_layer == 0


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "state.json").write_text('{"format_version": 3}'), "Upgrade surgery"),
        (lambda folder: (folder / "layer-0.safetensors").write_bytes(b"cut"), "use --overwrite alone"),
    ],
)
def test_saved_state_that_cannot_be_read_is_refused(interrupted, damage, message):
    damage(Path(".out.resume"))
    with pytest.raises(surgery.SurgeryError, match=message):
        surgery.convert(**interrupted, resume=True)


def test_layers_whose_hidden_states_were_not_saved_are_kept(interrupted, out):
    """As on a GPU, where they are saved seldom."""
    state = json.loads((path := Path(".out.resume/state.json")).read_text())
    path.write_text(json.dumps(state | {"streams_after": 0}))
    assert surgery.convert(**interrupted, resume=True).calibration.resumed_from_layer == 1
    surgery.convert(**interrupted | {"output": "unbroken"})
    assert_close(tiny.logits(out), tiny.logits(Path("unbroken")), atol=1e-2, rtol=0)


def test_no_other_verb_deletes_the_saved_work(interrupted, gpt2):
    pooled, out = surgery.convert(gpt2, groups=1, output="pooled").output, interrupted["output"]
    for verb in (surgery.export, surgery.eval, surgery.sweep, surgery.uptrain):
        with pytest.raises(surgery.SurgeryError, match="unfinished work of another command"):
            verb(gpt2 if verb is surgery.sweep else pooled, output=out)
    assert surgery.convert(**interrupted).calibration.resumed_from_layer == 1
