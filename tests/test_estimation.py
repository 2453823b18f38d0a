import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import surgery
from surgery.common.units import parse_count
from tests import tiny


@pytest.mark.parametrize("method", ["mean", "fit"])
def test_a_dry_run_writes_nothing_and_needs_no_weights(source, method):
    size = (source / "model.safetensors").stat().st_size
    (source / "model.safetensors").unlink()
    before = set(Path().rglob("*"))
    estimate = surgery.convert(source, groups=2, method=method, dry_run=True).estimate
    assert set(Path().rglob("*")) == before
    assert estimate.download_bytes == 0
    assert estimate.disk_bytes > 0.9 * size


def test_the_estimate_grows_with_the_tokens(llama):
    small, large = (
        surgery.convert(llama, groups=2, method="fit", tokens=tokens, dry_run=True).estimate
        for tokens in ("4k", "4M")
    )
    assert large.disk_bytes > 100 * small.disk_bytes
    assert large.memory_bytes > small.memory_bytes


def test_a_dry_run_refuses_what_the_run_would(llama):
    with pytest.raises(surgery.SurgeryError, match=r"no file none\.txt"):
        surgery.convert(llama, groups=2, method="fit", data="none.txt", dry_run=True)


def test_a_fit_that_would_fill_the_disk_is_refused_first(llama, text, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**20))
    surgery.convert(llama, groups=2)
    with pytest.raises(surgery.SurgeryError, match="1 MiB free"):
        surgery.convert(llama, groups=2, method="fit", data=text)


@pytest.mark.parametrize(
    ("text", "count"), [("32768", 32768), ("32k", 32768), ("5M", 5 * 2**20), ("1.5K", 1536)]
)
def test_counts_are_read_as_people_write_them(text, count):
    assert parse_count(text) == count


def test_a_shape_that_decodes_with_more_arithmetic_says_so(text):
    source = tiny.save(tiny.build("llama", max_position_embeddings=4096), "source")
    latent, shared = (
        surgery.convert(source, dry_run=True, **each).warnings for each in ({"latent_dim": 24}, {"groups": 1})
    )
    assert "slower than the source on a CPU" in latent[0] and "slower" not in "".join(shared)
