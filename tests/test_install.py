"""The package as users install it, away from the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]


def run(*command):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    finished = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


@pytest.fixture
def wheel(tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT)
    return next((tmp_path / "dist").glob("*.whl"))


def test_the_wheel_has_one_top_level_name(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name.partition("/")[0] for name in archive.namelist() if ".dist-info/" not in name}
    assert names == {"surgery"}


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_runs_a_shipped_recipe(origin, request, gpt2, text, tmp_path):
    requirement = request.getfixturevalue("wheel") if origin == "wheel" else f"git+{ROOT.as_uri()}"
    folder = tmp_path / "environment"
    venv.create(folder, with_pip=True)
    run(folder / "bin/pip", "install", "--no-deps", requirement)
    # Borrow the dependencies rather than download torch again. The editable install does not come along.
    (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    assert run(folder / "bin/python", "-c", "import surgery; print(surgery.__file__)").startswith(str(folder))
    result = json.loads(
        run(folder / "bin/surgery", "run", "mqa", gpt2, "--data", text, "--tokens", "512", "--json")
    )
    assert result["conversion"]["after"]["kv_heads"] == 1
    assert result["evaluations"][0]["kl"] > 0
    assert Path(result["conversion"]["output"], "modeling_surgery.py").is_file()
