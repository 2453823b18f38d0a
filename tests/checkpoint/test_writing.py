import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import surgery
from surgery import SurgeryError
from surgery.checkpoint import writer
from surgery.checkpoint.output import Output
from tests import tiny


def hidden_files():
    return sorted(path.name for path in Path().glob(".*"))


def test_side_files_come_along_and_only_the_head_count_changes(tmp_path, out):
    source = tiny.save(tiny.build("llama"), tmp_path / "source", chat=True)
    tiny.edit_config(source, remove=["rope_parameters"], rope_theta=130000)
    for name in ("LICENSE.txt", "adapter_model.safetensors", ".env", "README.md"):
        (source / name).write_text(name)
    before = tiny.contents(source)
    surgery.convert(source, groups=2, output=out)
    after = tiny.contents(out)
    assert tiny.contents(source) == before
    side = {
        "LICENSE.txt",
        "chat_template.jinja",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
    }
    assert after.keys() == side | {"config.json", "model.safetensors", "surgery.json", "README.md"}
    assert all(after[name] == before[name] for name in side)
    assert json.loads(after["config.json"]) == json.loads(before["config.json"]) | {"num_key_value_heads": 2}
    assert hidden_files() == []


def test_a_snapshot_of_symlinks_gives_real_files(llama, tmp_path, out):
    (snapshot := tmp_path / "snapshot").mkdir()
    for path in llama.iterdir():
        (snapshot / path.name).symlink_to(path)
    surgery.convert(snapshot, groups=2, output=out)
    assert not any(path.is_symlink() for path in out.iterdir())


def test_the_record_lists_every_stage(llama):
    surgery.convert(llama, groups=2, method="first", output="two")
    surgery.convert("two", keep=0.5, seed=7, output="one")
    record = json.loads(Path("one/surgery.json").read_text())
    settings = [stage["settings"] for stage in record["stages"]]
    assert [(s["groups"], s["method"], s["seed"]) for s in settings] == [(2, "first", 0), (1, "mean", 7)]
    assert record["format_version"] == 1
    assert record["stages"][0]["source"]["model"] == "./llama"
    assert record["stages"][0]["versions"]["surgery"] == surgery.__version__


def test_inside_a_checkpoint_the_default_output_goes_beside_it(llama, monkeypatch):
    monkeypatch.chdir(llama)
    assert surgery.convert(groups=2).output == str(llama.parent / "llama-gqa2")


@pytest.mark.parametrize("output", ["llama", "llama/inside", ".", "link"])
def test_the_source_is_never_the_output(llama, output):
    Path("link").symlink_to(llama)
    with pytest.raises(SurgeryError, match="source is never written to"):
        surgery.convert(llama, groups=2, output=output, overwrite=True)


def test_overwrite_is_needed_and_replaces_the_whole_output(llama, out, monkeypatch):
    surgery.convert(llama, groups=2, output=out)
    with pytest.raises(SurgeryError, match="--overwrite"):
        surgery.convert(llama, groups=1, output=out)
    monkeypatch.setattr("surgery.checkpoint.writer.SHARD_BYTES", 10_000)
    surgery.convert(llama, groups=1, output=out, overwrite=True)
    assert not (out / "model.safetensors").exists()
    assert tiny.load(out).config.num_key_value_heads == 1


@pytest.mark.parametrize("is_earlier_output", [False, True])
def test_overwrite_never_deletes_the_users_own_files(llama, out, is_earlier_output):
    surgery.convert(llama, groups=2, output=out) if is_earlier_output else out.mkdir()
    (out / "notes.txt").write_text("mine")
    with pytest.raises(SurgeryError, match="notes.txt" if is_earlier_output else "not an earlier output"):
        surgery.convert(llama, groups=1, output=out, overwrite=True)
    assert (out / "notes.txt").read_text() == "mine"


def test_a_shard_fills_while_the_one_before_is_written(tmp_path, monkeypatch):
    filled, save = threading.Event(), writer.save_tensors

    def save_once_filled(tensors, path):
        assert filled.wait(30)
        save(tensors, path)

    monkeypatch.setattr(writer, "save_tensors", save_once_filled)
    monkeypatch.setattr(writer, "SHARD_BYTES", 80)
    with writer.ShardWriter(tmp_path) as shards:
        for name in "abcd":
            shards.add(name, torch.ones(10))
        filled.set()
    assert len(list(tmp_path.glob("model-*.safetensors"))) == 2


def test_a_second_run_on_one_output_is_refused(llama, out):
    with Output.choose(out, llama, overwrite=False).writing() as folder:
        (folder / "first").touch()
        (folder / "surgery.json").write_text("{}")
        with pytest.raises(SurgeryError, match="Another run"):
            surgery.convert(llama, groups=2, output=out)
    assert (out / "first").exists()


def test_free_space_is_checked_first(llama, out, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1024))
    with pytest.raises(SurgeryError, match="1 KiB free"):
        surgery.convert(llama, groups=2, output=out)
    assert not out.exists()


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))", 1),
        ("surgery.conversion.stage.write_side_files = lambda *_: os.kill(os.getpid(), 9)", -signal.SIGKILL),
    ],
    ids=["write fails", "killed"],
)
def test_a_failed_run_harms_nothing_and_a_rerun_clears_up(llama, out, fault, status):
    surgery.convert(llama, groups=2, output=out)
    earlier = tiny.contents(out)
    script = f"import os, surgery.cli, surgery.conversion.stage; {fault}; surgery.cli.main()"
    command = [
        sys.executable,
        "-B",
        "-c",
        script,
        "convert",
        llama,
        "--groups",
        "1",
        "-o",
        out,
        "--overwrite",
    ]
    failed = subprocess.run(command, capture_output=True, text=True)
    assert failed.returncode == status
    assert "Traceback" not in failed.stderr
    assert tiny.contents(out) == earlier
    assert not list(Path().glob(".*/config.json"))
    surgery.convert(llama, groups=1, output=out, overwrite=True)
    assert hidden_files() == []


def test_an_output_moved_aside_by_a_killed_run_is_put_back(llama, out):
    surgery.convert(llama, groups=2, output=out)
    earlier = tiny.contents(out)
    out.rename(".out.replaced")
    with pytest.raises(SurgeryError, match="already exists"):
        surgery.convert(llama, groups=1, output=out)
    assert tiny.contents(out) == earlier


@pytest.mark.parametrize("name", ["README.md", "config.json", "model.safetensors"])
def test_overwrite_keeps_a_file_that_has_been_changed(llama, out, name):
    surgery.convert(llama, groups=2, output=out)
    with (out / name).open("ab") as file:
        file.write(b"\n")
    before = tiny.contents(out)
    with pytest.raises(SurgeryError, match=f"{name}, which has been changed"):
        surgery.convert(llama, groups=1, output=out, overwrite=True)
    assert tiny.contents(out) == before


def test_the_figures_that_eval_adds_are_no_change_but_an_edit_before_them_is(llama, out):
    quick = {"windows": 1, "speed": False, "recall": False}
    surgery.convert(llama, groups=2, output=out)
    surgery.eval(out, **quick)
    surgery.convert(llama, groups=1, output=out, overwrite=True)
    (out / "README.md").write_text((out / "README.md").read_text() + "My notes.")
    surgery.eval(out, **quick)
    with pytest.raises(SurgeryError, match="has been changed"):
        surgery.convert(llama, groups=2, output=out, overwrite=True)


@pytest.mark.parametrize("umask", [0o022, 0o027])
def test_every_file_follows_the_umask(llama, out, umask):
    before = os.umask(umask)
    try:
        surgery.convert(llama, groups=2, output=out)
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in out.iterdir()} == {0o666 & ~umask}
