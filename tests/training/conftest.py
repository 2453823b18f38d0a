import pytest

import surgery


@pytest.fixture
def pooled(llama, tmp_path):
    surgery.convert(llama, groups=2, output=tmp_path / "pooled")
    return tmp_path / "pooled"


@pytest.fixture
def job(pooled, text, out):
    """Eight steps of four windows."""
    paths = {"model": str(pooled), "data": str(text), "output": str(out)}
    return paths | {"tokens": 1024, "seq_len": 32, "batch_size": 4, "dtype": "float32", "device": "cpu"}
