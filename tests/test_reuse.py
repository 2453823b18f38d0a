"""Stale work is never reused, and finished work is never lost."""

import itertools
import json
import random
import re
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

import surgery
from surgery import SurgeryError
from surgery.cli import main
from surgery.common import progress
from tests import tiny

FIT = "{method: fit, tokens: 64, tune: false}"
TRAIN = "{tokens: 64, seq_len: 16, save_every: 2, teacher: teacher}"
SCORE = "{seq_len: 16, windows: 1, speed: false, recall: false, chat: false, rivals: false, data: scored.txt}"
FILES = {
    "recipe.yaml": f"stages: [convert: {FIT}, uptrain: {TRAIN}, uptrain: {TRAIN}, eval: {SCORE}]",
    "scored.txt": tiny.prose(4, seed=9),
}
# What can change, and the words that a refusal must then have.
NAMES = {
    "groups": "groups",
    "source": "weights|source|model",
    "teacher": "teacher",
    "text": "text|data",
    "template": "template",
}


def lay_out(folder, versions):
    """Every input, as `versions` has it."""
    for name in ("source", "teacher"):
        model = tiny.build("llama")
        model.model.layers[1].self_attn.v_proj.weight.data *= 1 + versions[name] / 4
        tiny.save(model, folder / name, chat=name == "source" and bool(versions["template"]))
    if not versions["template"]:
        (folder / "source/chat_template.jinja").unlink(missing_ok=True)
    points = [{"groups": 2 - versions["groups"]}, {"groups": 2, "method": "first"}]
    sweep = f"points: {points}\nuptrain: {TRAIN}\neval: {SCORE}"
    for name, content in (
        FILES | {"text.txt": tiny.prose(20, versions["text"]), "sweep.yaml": sweep}
    ).items():
        (folder / name).write_text(content, encoding="utf-8")


def outcome(verb, versions, output="out", **flags):
    if verb == "sweep":
        result = surgery.sweep(
            "source", recipe="sweep.yaml", data="text.txt", fp8=False, output=output, **flags
        )
        return [(point.name, point.error or round(point.kl, 6)) for point in result.points]
    result = surgery.run(
        "recipe.yaml", "source", groups=2 - versions["groups"], data="text.txt", output=output, **flags
    )
    return (
        Path(output, "model.safetensors").read_bytes(),
        Path(output, "chat_template.jinja").exists(),
        result.evaluations[-1].kl,
    )


@pytest.fixture
def kill_at(monkeypatch):
    """Interrupts at the nth line of progress that has some words."""
    wanted, show = {"nth": 0, "words": ""}, progress._console.print

    def watched(message, **options):
        if wanted["words"] in message:
            wanted["nth"] -= 1
            if wanted["nth"] == 0:
                raise KeyboardInterrupt
        show(message, **options)

    monkeypatch.setattr(progress._console, "print", watched)
    return lambda words="", nth=1: wanted.update(words=words, nth=nth)


@pytest.fixture
def versions():
    lay_out(Path(), zeros := dict.fromkeys(NAMES, 0))
    return zeros


@pytest.mark.parametrize("verb", ["run", "sweep"])
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(1, 3))])
def test_any_history_ends_in_a_refusal_that_names_the_change_or_in_a_fresh_runs_result(
    verb, seed, versions, kill_at
):
    draw, changed, fresh, numbers = random.Random(seed), set(), {}, itertools.count()
    for step in range(10):
        if step and draw.random() < 0.5:
            changed.add(name := draw.choice(list(NAMES)))
            versions[name] ^= 1
            lay_out(Path(), versions)
        flags = {"resume": draw.random() < 0.75, "overwrite": step == 9 or draw.random() < 0.3}
        kill_at(nth=draw.randint(1, 30) if step < 9 and draw.random() < 0.7 else 0)
        try:
            found = outcome(verb, versions, **flags)
        except KeyboardInterrupt:
            continue
        except SurgeryError as error:
            assert re.search(
                "|".join(
                    ["already exists. Change -o", *(f"differs in .*({NAMES[each]})" for each in changed)]
                ),
                str(error),
            )
            continue
        kill_at(nth=0)
        if (key := tuple(versions.values())) not in fresh:
            fresh[key] = outcome(verb, versions, f"fresh-{next(numbers)}")
        assert found == fresh[key]


def test_a_stage_that_is_made_again_drops_those_after_it(versions, kill_at):
    for groups in (0, 1):
        kill_at("Training on", 2 - groups)
        with pytest.raises(KeyboardInterrupt):
            outcome("run", versions | {"groups": groups}, overwrite=True)
    assert not list(Path(".out.resume").glob("*stage-2*/*.json"))
    outcome("run", versions | {"groups": 1}, resume=True)
    assert surgery.inspect("out").kv_heads == 1


@pytest.mark.usefixtures("on_cpu")
def test_a_recipe_resumes_in_its_closing_eval_after_its_inputs_move_and_in_another_dtype(
    versions, kill_at, capsys
):
    for words, flags in (("Layer 0", {}), ("Training on", {"dtype": "bfloat16"}), ("Running", {})):
        kill_at(words)
        with pytest.raises(KeyboardInterrupt):
            outcome("run", versions, resume=True, **{"dtype": "float32"} | flags)
    assert "ran on cpu in float32, and the rest will run on cpu in bfloat16" in capsys.readouterr().err
    fit = json.loads(Path("out/surgery.json").read_text())["stages"][0]["calibration"]
    assert fit["runtimes"] == ["cpu in float32", "cpu in bfloat16"]
    moved = {"model": shutil.move("source", "moved"), "data": shutil.move("text.txt", "moved.txt")}
    result = surgery.run("recipe.yaml", **moved, groups=2, output="out", resume=True)
    assert (result.conversion, result.uptrainings, len(result.evaluations)) == (None, [], 1)
    with pytest.raises(SurgeryError, match=r"differs in groups \(was 2, is 1\)"):
        surgery.run("recipe.yaml", **moved, groups=1, output="out", resume=True)


def test_a_second_run_is_refused_before_it_touches_the_live_one(versions, monkeypatch):
    refusals, show = [], progress._console.print

    def intrude(message, **options):
        if message.startswith(("Training on", "Running")):
            with pytest.raises(SurgeryError, match="Another run") as refusal:
                outcome("run", versions | {"groups": 1}, overwrite=True)
            refusals.append(refusal)
        show(message, **options)

    monkeypatch.setattr(progress._console, "print", intrude)
    outcome("run", versions)
    assert len(refusals) == 4 and surgery.inspect("out").kv_heads == 2


def test_kept_models_are_scored_again_without_being_made_again(versions, capsys):
    outcome("sweep", versions, keep_models="kept")
    capsys.readouterr()
    again = outcome("sweep", versions, keep_models="kept", windows=2)
    assert "Training" not in capsys.readouterr().err
    assert again == outcome("sweep", versions, "fresh", windows=2)


def test_an_interrupt_between_the_renames_leaves_the_earlier_output(llama, out, monkeypatch):
    surgery.convert(llama, groups=2, output=out)
    earlier, rename = tiny.contents(out), Path.rename

    def interrupted(path, target):
        if path.name.endswith(".partial"):
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        surgery.convert(llama, groups=1, output=out, overwrite=True)
    assert tiny.contents(out) == earlier


def test_a_key_given_twice_is_refused_with_its_line(llama):
    Path("twice.yaml").write_text("stages:\n- convert:\n    groups: 2\n    groups: 1\n")
    with pytest.raises(SurgeryError, match="line 4 gives the key 'groups' twice"):
        surgery.run("twice.yaml", llama)


def test_control_characters_in_names_do_not_reach_the_terminal(llama):
    name = str(llama.rename("a\x1b[2J\x9b\rb"))
    for words in (["inspect", name], ["convert", name, "--groups", "3"], ["eval", name, "--quick"]):
        shown = CliRunner().invoke(main, words, color=True).output
        assert "a\\x1b[2J" in shown and not {"\x1b", "\x9b", "\r"} & set(shown)
