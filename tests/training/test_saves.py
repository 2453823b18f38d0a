import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import surgery
from surgery.training import loop
from tests import tiny

# The second save's tensors are all written, but the state does not name them yet.
KILLED_WHILE_SAVING = """
import json, os, sys, torch, surgery, surgery.provenance.unfinished as saves
torch.set_num_threads(1)
write = saves.write_json
saves.write_json = lambda to, what: os.kill(os.getpid(), 9) if what["step"] > 3 else write(to, what)
surgery.uptrain(**json.loads(sys.argv[1]))
"""


def outcome(folder):
    rows = [json.loads(line) for line in Path(folder, "training.jsonl").read_text().splitlines()]
    return Path(folder, "model.safetensors").read_bytes(), [row | {"tokens_per_second": 0} for row in rows]


@pytest.fixture
def interrupt(monkeypatch):
    def run(verb, at, *arguments, **settings):
        step = loop.Loop._step

        def stop(self, index, share):
            if index == at:
                raise KeyboardInterrupt
            return step(self, index, share)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(loop.Loop, "_step", stop)
            verb(*arguments, **settings)

    return run


@pytest.mark.exhaustive
def test_a_run_killed_in_a_save_resumes_to_the_weights_of_an_unbroken_one(job, out):
    job |= {"save_every": 3}
    assert (
        subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, json.dumps(job)]).returncode
        == -signal.SIGKILL
    )
    assert not out.exists()
    assert surgery.uptrain(**job, resume=True).resumed_from_step == 3
    assert surgery.uptrain(**job | {"output": "unbroken"}, resume=True).resumed_from_step == 0
    assert outcome(out) == outcome("unbroken")
    assert not list(out.parent.glob(".out*"))


@pytest.mark.parametrize(
    "more", [{"train": "all"}, {"train": "lora"}, {"objective": "lm"}, {"data": None}, {"dtype": "bfloat16"}]
)
def test_resuming_in_a_later_epoch_is_exact(job, out, more, interrupt):
    Path("short.txt").write_text(tiny.prose(lines=8))
    job |= {"data": "short.txt", "save_every": 2} | more
    interrupt(surgery.uptrain, 5, **job)
    shutil.rmtree("cache", ignore_errors=True)
    assert surgery.uptrain(**job, resume=True).resumed_from_step == 4
    assert not Path("cache/text").exists()  # the teacher wrote nothing again
    surgery.uptrain(**job | {"output": "unbroken"})
    assert outcome(out) == outcome("unbroken")


def test_resuming_something_else_names_the_difference(job, pooled, interrupt):
    interrupt(surgery.uptrain, 3, **job, save_every=2)
    Path("other.txt").write_text(tiny.prose(seed=1))
    for changes, named in [
        ({"seed": 1}, r"seed \(was 0, is 1\)"),
        ({"lr": 1e-3}, "lr"),
        ({"tokens": 2048}, "tokens"),
        ({"data": "other.txt"}, "data"),
        ({"teacher": pooled}, "the teacher"),
    ]:
        with pytest.raises(surgery.SurgeryError, match=f"differs in {named}"):
            surgery.uptrain(**job | changes, resume=True)
    moved = {"data": shutil.move(job["data"], "moved.txt"), "micro_batch_size": 1}
    assert surgery.uptrain(**job | moved, resume=True).resumed_from_step == 2


def test_an_edit_past_the_first_chunk_is_noticed(job, text, interrupt, monkeypatch):
    monkeypatch.setattr("surgery.training.text.LARGEST_CHUNK", 300)
    interrupt(surgery.uptrain, 7, **job, save_every=6)
    lines = text.read_text().splitlines(keepends=True)
    lines[10], lines[11] = lines[11], lines[10]
    text.write_text("".join(lines))
    with pytest.raises(surgery.SurgeryError, match="not the text that the unfinished run read"):
        surgery.uptrain(**job, resume=True)


def test_a_damaged_or_later_save_is_refused(job, interrupt):
    interrupt(surgery.uptrain, 3, **job, save_every=2)
    next(Path(".out.resume").glob("step-2-*/model.safetensors")).write_bytes(b"half")
    with pytest.raises(surgery.SurgeryError, match="damaged"):
        surgery.uptrain(**job, resume=True)
    Path(".out.resume/training.json").write_text('{"format_version": 3}')
    with pytest.raises(surgery.SurgeryError, match="Upgrade surgery"):
        surgery.uptrain(**job, resume=True)


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_save(job, out, monkeypatch):
    step = loop.Loop._step

    def poison(self, index, share):
        if index == 3:
            next(iter(self.optimiser.trained.values())).data.fill_(torch.inf)
        return step(self, index, share)

    with monkeypatch.context() as patch, pytest.raises(surgery.SurgeryError, match=r"step 4.*save of step 3"):
        patch.setattr(loop.Loop, "_step", poison)
        surgery.uptrain(**job, save_every=1)
    assert not out.exists()
    assert surgery.uptrain(**job, resume=True).resumed_from_step == 3
    assert tiny.logits(out).isfinite().all()


def test_a_recipe_resumes_without_repeating_a_finished_stage(llama, text, out, interrupt):
    flags = {
        "data": text,
        "tokens": 512,
        "pretraining_tokens": None,
        "save_every": 2,
        "windows": 1,
        "output": out,
    }
    interrupt(surgery.run, 3, "gqa-paper", llama, **flags)
    with pytest.raises(surgery.SurgeryError, match="differs in groups"):
        surgery.run("gqa-paper", llama, **flags, groups=2, resume=True)
    result = surgery.run("gqa-paper", llama, **flags, resume=True)
    assert (result.conversion, result.uptrainings[0].resumed_from_step) == (None, 2)
    assert not list(out.parent.glob(".out*"))


def test_a_damaged_save_is_refused_and_overwrite_starts_again(job, interrupt):
    interrupt(surgery.uptrain, 5, **job | {"save_every": 2})
    tiny.zero_the_end(next(Path(".out.resume").glob("step-*/*.safetensors")))
    with pytest.raises(surgery.SurgeryError, match=r"damaged.*checksum"):
        surgery.uptrain(**job)
    assert surgery.uptrain(**job, overwrite=True).resumed_from_step == 0


def test_the_same_command_goes_on_and_a_conversion_leaves_its_work_alone(job, interrupt):
    interrupt(surgery.uptrain, 5, **job | {"save_every": 2})
    with pytest.raises(surgery.SurgeryError, match="unfinished work of another command"):
        surgery.convert(job["model"], groups=1, output=job["output"])
    assert surgery.uptrain(**job).resumed_from_step == 4
