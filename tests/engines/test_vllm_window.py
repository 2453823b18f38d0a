"""The modules for vLLM's backend, on a kernel of our own. test_vllm.py runs them in vLLM."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import surgery
from surgery.modeling.vllm_window import for_vllm
from surgery.modeling.window_kernel import Reach, attend
from tests import tiny


def kernel(module, query, key, value, _, scaling, s_aux):
    """It has only a sink logit, and rounds any spare dimensions to FP8."""

    def rounded(heads):
        own, spare = heads.tensor_split([module.head_dim], dim=3)
        return torch.cat([own, spare.to(torch.float8_e4m3fn).float()], dim=3)

    return attend(*map(rounded, (query, key, value)), scaling, Reach(module.window, 0, s_aux)), None


@pytest.mark.parametrize("sink", ["constant", "logit"])
@torch.no_grad()
def test_a_kernel_with_only_a_sink_logit_gives_the_same_model(sink, llama, text, out, monkeypatch):
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS, "vllm", kernel)
    monkeypatch.setitem(sys.modules, "vllm.distributed", SimpleNamespace(get_tensor_model_parallel_rank=int))
    job = {"data": text, "tokens": 512, "seq_len": 32, "dtype": "float32", "tune": False}
    surgery.convert(llama, window_layers="0-1", window=5, sink=sink, output=out, **job)
    model, tokens = tiny.load(out), tiny.tokens(1, 30)
    expected = model(tokens).logits
    for layer in model.model.layers:
        layer.self_attn = for_vllm(layer.self_attn)
    assert_close(model(tokens, use_cache=False).logits, expected, atol=5e-3, rtol=0)

    layer.self_attn.attn = SimpleNamespace(sliding_window=None)
    with pytest.raises(ValueError, match="did not give the layer its window"):
        model(tokens, use_cache=False)
