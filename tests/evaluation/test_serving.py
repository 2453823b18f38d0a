from pathlib import Path
from unittest.mock import Mock

import gguf
import pytest
import torch
from torch.testing import assert_close

import surgery
from surgery import SurgeryError
from surgery.architecture.cache_types import CACHE_TYPES
from surgery.checkpoint.loading import load_model
from surgery.checkpoint.source import Source
from surgery.common.runtime import Runtime
from surgery.evaluation import loads
from surgery.inference.decoding import advance, measure_size
from surgery.inference.rounded_cache import rounded_entries, to_fp8, to_q4
from tests import tiny

QUICK = {"seq_len": 32, "windows": 2, "recall": False, "dtype": "float32"}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(params=["grouped", "linear", "latent"])
def converted(request, text):
    if request.param == "linear":
        return tiny.hybrid("llama", {0: {}}, "hybrid")
    source = tiny.save(tiny.build("gpt_neox"), "source")
    shape = {"groups": 2} if request.param == "grouped" else {"latent_dim": 16, "tokens": 256, "tune": False}
    return Path(surgery.convert(source, data=text, **shape).output)


def decoded(model, cache=None):
    tokens = tiny.tokens()
    return advance(model, tokens[:, -1:], advance(model, tokens[:, :-1], cache)[1])


@pytest.mark.varied_families
def test_an_fp8_cache_costs_a_little_in_every_family(source):
    result = surgery.eval(source, baseline=source, cache_dtype="fp8", **QUICK)
    assert 0 < result.kl < 0.05
    assert result.baseline.cache_bytes_per_token == 4 * result.model.cache_bytes_per_token
    assert result.model.decode_tokens_per_second is None


def test_what_is_cached_is_what_fp8_can_hold(converted):
    model = tiny.load(converted)
    exact, _ = decoded(model)
    with tiny.rounding(model, 8):
        cache, rounded = advance(model, tiny.tokens(8, 60))[1], decoded(model)[0]
    assert torch.equal(decoded(model)[0], exact)
    assert all(len(held.unique()) < 256 for held in (cache.layers[1].keys, cache.layers[1].values))
    assert 0 < (rounded - exact).abs().max() < exact.abs().max() / 4


def test_fp8_saturates_as_it_does_with_the_engines_scale_of_one():
    assert to_fp8(torch.tensor([-5000.0, 3.1, 0.0])).tolist() == [-448, 3, 0]


def test_q4_0_has_sixteen_steps_a_block_and_is_rotated_only_where_llama_cpp_rotates():
    keys, kind = torch.randn(200, 64, generator=torch.Generator().manual_seed(0)), CACHE_TYPES["q4_0"]
    assert to_q4(torch.tensor([8.0, -7.9, 0.4, 3.3])).tolist() == [8, -7, 0, 3]
    keys[:, ::32] += 20
    plain = rounded_entries(keys, kind, is_latent=True)
    assert max(len(block.unique()) for block in plain.view(-1, 32)) <= 16
    assert_close(rounded_entries(keys[:, :32], kind), plain[:, :32])
    assert (rounded_entries(keys, kind) - keys).norm() < 0.6 * (plain - keys).norm()


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_ggmls_caches_round_as_its_own_package_does(name):
    keys, kind = (
        torch.randn(50, 96, generator=torch.Generator().manual_seed(0)),
        gguf.GGMLQuantizationType[name.upper()],
    )
    stored = gguf.quantize(keys.numpy(), kind)
    ours, theirs = rounded_entries(keys, CACHE_TYPES[name]), torch.tensor(gguf.dequantize(stored, kind))
    assert (ours - theirs).norm() < 0.1 * (ours - keys).norm()  # it keeps each scale in 16 bits
    assert stored.nbytes == 2 * keys.numel() * CACHE_TYPES[name].share(96)


def test_the_timed_cache_gives_the_logits_of_the_usual_one(converted):
    model, runtime = tiny.load(converted), Runtime.choose("cpu", "float32")
    server = loads.LoadTimer(model, measure_size(model), runtime, tiny.tokens()[0])
    assert_close(decoded(model, server.empty_cache(20))[0], decoded(model)[0])


def test_running_out_of_memory_at_one_point_is_a_result(llama, monkeypatch):
    def cramped(model, tokens, cache):
        if tokens.numel() > 100:
            raise torch.OutOfMemoryError
        return advance(model, tokens, cache)

    monkeypatch.setattr(loads, "advance", cramped)
    result = surgery.eval(llama, contexts="8,64", batch_sizes=[1, 4, 2**40], **QUICK)
    found = {(load.context, load.batch_size): load for load in result.model.loads}
    assert [shape for shape, load in found.items() if load.out_of_memory] == [
        (8, 2**40),
        (64, 4),
        (64, 2**40),
    ]
    assert found[64, 1].decode_tokens_per_second > 0 < found[8, 4].prefill_tokens_per_second
    assert found[32, 1].decode_tokens_per_second == result.model.decode_tokens_per_second


@pytest.mark.parametrize("room", [0, 1, 37, 100, 500])
def test_the_largest_batch_is_found_exactly(room, monkeypatch):
    def advance(_, tokens, cache=None):
        if cache and len(tokens) > room:
            raise torch.OutOfMemoryError
        return None, Mock()

    monkeypatch.setattr(loads, "advance", advance)
    monkeypatch.setattr(loads.LoadTimer, "_gpus", {"gpu"})
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 100))
    timer = loads.LoadTimer(None, Mock(at=lambda _: 1), None, torch.arange(4))
    assert timer.largest_batch(4) == min(room, 100)


def test_a_model_that_accelerate_has_spread_scores_the_same(converted, monkeypatch):
    options = QUICK | {"prompt": "abc", "device": "cpu"}
    whole = surgery.eval(converted, **options).model
    source, model = Source.locate(converted), tiny.load(converted)
    base = source.architecture.family.base
    places = {f"{base}.{name}": "cpu" for name, _ in model.base_model.named_children() if name != "layers"}
    places |= {name: "cpu" for name, _ in model.named_children() if name != base}
    places |= {f"{base}.layers.{layer}": "disk" for layer in range(tiny.LAYERS)}
    monkeypatch.setattr("surgery.checkpoint.loading.placement", lambda *_: places)
    assert any(
        weight.is_meta for weight in load_model(source, Runtime.choose("cpu"), spread=True).parameters()
    )
    spread = surgery.eval(converted, **options).model
    assert (spread.perplexity, spread.sample) == (pytest.approx(whole.perplexity), whole.sample)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"contexts": "65"}, "fewer than --contexts 65"),
        ({"contexts": "16", "speed": False}, "time nothing"),
        ({"largest_batch": True, "device": "cpu"}, "CUDA GPU"),
    ],
)
def test_timings_that_cannot_be_taken_are_refused(llama, options, message):
    with pytest.raises(SurgeryError, match=message):
        surgery.eval(llama, **options)


@needs_cuda
def test_a_gpu_gives_peak_memory_and_a_larger_batch_for_a_smaller_cache(llama, out):
    surgery.convert(llama, groups=1, output=out)
    torch.cuda.set_per_process_memory_fraction(0.01)
    try:
        result = surgery.eval(out, baseline=llama, largest_batch=True, **QUICK)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert result.model.loads[0].peak_memory_bytes > 0
    assert result.model.largest_batch > result.baseline.largest_batch > 0
