import gc
import os
import shutil
import tempfile

import pytest

# Read when transformers is imported. Keeps bundled code out of the user's own cache.
os.environ["HF_MODULES_CACHE"] = tempfile.mkdtemp(prefix="surgery-modules-")
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

import torch

from tests import tiny

torch.set_num_threads(1)  # tiny models only lose by threads


def pytest_collection_finish():
    gc.freeze()  # or each of the package's collections walks all of torch and transformers


def pytest_unconfigure():
    shutil.rmtree(os.environ["HF_MODULES_CACHE"], ignore_errors=True)


@pytest.fixture(autouse=True)
def isolated(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SURGERY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(os, "fsync", lambda _: None)  # slow, and no test cuts the power
    if not request.node.get_closest_marker("draws"):  # a plot takes longer than a tiny run
        monkeypatch.setattr("surgery.training.logger._plot", lambda _, path, __: path.write_bytes(b"plot"))
        monkeypatch.setattr("surgery.reporting.files.plots", lambda _: [])
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that takes the `family` fixture runs on five in `make test`, unless it is marked otherwise."""
    items[:] = [item for item in items if not _repeats(item)]
    for item in items:
        if "family" in item.fixturenames and (family := _family_of(item)):
            named = item.get_closest_marker("families")
            quick = (
                named.args
                if named
                else tiny.VARIED
                if item.get_closest_marker("varied_families")
                else tiny.UNLIKE
            )
            if family not in quick:
                item.add_marker(pytest.mark.exhaustive)


def _repeats(item):
    return item.get_closest_marker("unlike_families") and _family_of(item) not in tiny.UNLIKE


def _family_of(item):
    """None if the test lists its own families."""
    listed = any("family" in mark.args[0] for mark in item.iter_markers("parametrize"))
    return None if listed else item.callspec.params["family"]


@pytest.fixture(params=tiny.DECODERS)
def family(request):
    return request.param


@pytest.fixture
def source(family, tmp_path):
    return tiny.save(tiny.build(family), tmp_path / family)


@pytest.fixture
def on_cpu(monkeypatch):
    """For a test that reads a run's own tensors, or expects the same rounding by two routes."""
    monkeypatch.setattr("surgery.common.runtime._best_device", lambda: torch.device("cpu"))


@pytest.fixture
def llama(tmp_path):
    return tiny.save(tiny.build("llama"), tmp_path / "llama")


@pytest.fixture
def gpt2(tmp_path):
    return tiny.save(tiny.build("gpt2"), tmp_path / "gpt2")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(tiny.prose(), encoding="utf-8")
    return path
