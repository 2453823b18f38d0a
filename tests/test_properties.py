import shutil
from fractions import Fraction
from pathlib import Path
from tempfile import mkdtemp

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import surgery
from surgery.common.units import parse_count
from surgery.settings.convert import ConvertSettings
from surgery.settings.layer_specs import parse_layers
from tests import tiny

SEEDED = settings(
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
NEAR_MISSES = st.text("0123456789.,-%kMe _+\n²٣", max_size=12) | st.text(max_size=8)


@settings(SEEDED, max_examples=30)
@given(
    family=st.sampled_from(["llama", "qwen2", "qwen3", "olmo2", "cohere"]),
    factors=st.tuples(st.integers(1, 3), st.integers(2, 3), st.integers(1, 2)),
    head_dim=st.sampled_from([2, 6, 16]),
    dtype=DTYPES,
    method=st.sampled_from(["mean", "first"]),
)
def test_any_expanded_model_converts_back_bit_for_bit(family, factors, head_dim, dtype, method):
    (groups, copies, readers), folder = factors, Path(mkdtemp(dir="."))
    heads = groups * copies * readers
    shape = {"num_attention_heads": heads, "num_key_value_heads": groups, "hidden_size": 4 * heads}
    source = tiny.save(tiny.build(family, **shape, head_dim=head_dim).to(dtype), folder / "source")
    # With few enough bits, the mean of three copies is exact in fp32.
    expected = {name: tensor.bfloat16().to(dtype) for name, tensor in tiny.tensors(source).items()}

    def expanded(name, tensor):
        if not any(part in name for part in ("k_proj", "v_proj", *["k_norm"] * (family != "qwen3"))):
            return tensor
        return tensor.view(groups, -1).repeat_interleave(copies, dim=0).view(-1, *tensor.shape[1:])

    tiny.edit_tensors(source, lambda _: {name: expanded(name, t) for name, t in expected.items()})
    tiny.edit_config(source, num_key_value_heads=groups * copies)
    surgery.convert(source, groups=groups, method=method, output=folder / "out")
    assert_close(tiny.tensors(folder / "out"), expected, atol=0, rtol=0)


@settings(SEEDED, max_examples=25)
@given(data=st.data(), pickled=st.booleans(), shard_bytes=st.integers(1, 100_000))
def test_no_split_into_shards_changes_the_result(llama, monkeypatch, data, pickled, shard_bytes):
    folder, tensors = Path(mkdtemp(dir=".")), tiny.tensors(llama)
    surgery.convert(llama, groups=2, output=folder / "expected")
    places = data.draw(st.lists(st.integers(0, 4), min_size=len(tensors), max_size=len(tensors)))
    tiny.reshard(shutil.copytree(llama, folder / "source"), places, pickled)
    with monkeypatch.context() as patch:
        patch.setattr("surgery.checkpoint.writer.SHARD_BYTES", shard_bytes)
        patch.setattr("surgery.checkpoint.shards.REMAP_BYTES", shard_bytes)
        surgery.convert(folder / "source", groups=2, output=folder / "out")
    assert_close(tiny.tensors(folder / "out"), tiny.tensors(folder / "expected"), atol=0, rtol=0)


@SEEDED
@given(st.integers(0, 10**9), st.sampled_from(["", "k", "K", "m", "M", "B"]))
def test_a_count_is_read_exactly(number, unit):
    assert parse_count(f" {number}{unit} ") == number << 10 * ["", "k", "m", "b"].index(unit.lower())


@SEEDED
@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 9)), min_size=1), st.integers(1, 100))
def test_layers_are_read_as_written(spans, share):
    written = ", ".join(f"{first}-{first + more}" if more else str(first) for first, more in spans)
    assert parse_layers(written) == [range(first, first + more + 1) for first, more in spans]
    assert parse_layers(f"{share}%") == Fraction(share, 100)


@pytest.mark.parametrize("key", ["tokens", "linear_layers"])
@settings(SEEDED, max_examples=300)
@given(written=NEAR_MISSES)
def test_any_text_is_either_understood_or_refused_by_name(key, written):
    try:
        understood = ConvertSettings.build({key: written})
    except surgery.SurgeryError as error:
        assert key in str(error)
    else:
        assert understood.tokens > 0 if key == "tokens" else parse_layers(understood.linear_layers)
