from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from transformers import Qwen3_5TextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from surgery.modeling import linear_kernels
from surgery.modeling.linear_attention import LinearAttention
from surgery.modeling.linear_shape import LinearShape
from tests import tiny

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
HIDDEN = 16


def naive(query, key, value, log_decay, strength, state):
    outputs = []
    for token in range(key.shape[2]):
        k, v = key[:, :, token], value[:, :, token]
        state = state * log_decay[:, :, token, None, None].exp()
        if strength is not None:
            v = strength[:, :, token, None] * (v - torch.einsum("bhk,bhkv->bhv", k, state))
        state = state + torch.einsum("bhk,bhv->bhkv", k, v)
        outputs.append(torch.einsum("bhrk,bhkv->bhrv", query[:, :, :, token], state))
    return torch.stack(outputs, dim=3), state


def inputs(tokens, delta, readers=2, device="cpu", size=8):
    torch.manual_seed(0)
    tensors = (
        torch.randn(2, 3, readers, tokens, size) * size**-0.5,
        F.normalize(torch.randn(2, 3, tokens, size), dim=-1),
        torch.randn(2, 3, tokens, 2 * size),
        -torch.rand(2, 3, tokens) * torch.tensor([0.0, 0.1, 5.0])[:, None],
        torch.rand(2, 3, tokens) if delta else None,
        torch.randn(2, 3, size, 2 * size),
    )
    return [None if t is None else t.to(device).requires_grad_() for t in tensors]


def layer(**changes):
    torch.manual_seed(0)
    return tiny.randomised(LinearAttention(HIDDEN, 0, LinearShape(**tiny.LINEAR | changes)))


@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize("tokens", [1, 7, 64, 150])
def test_each_form_equals_the_naive_recurrence_in_outputs_state_and_gradients(tokens, delta):
    def results(form):
        given = inputs(tokens, delta)
        output, state = form(*given)
        loss = output.sin().sum() + state.sin().sum()
        return output, state, torch.autograd.grad(loss, [t for t in given if t is not None])

    assert_close(results(linear_kernels.mix), results(naive), atol=5e-4, rtol=1e-4)


def test_plain_is_causal_q_k_v():
    module, hidden = layer(mixer="plain"), torch.randn(1, 70, HIDDEN)
    q, k = (p(hidden)[0].view(70, 2, 8).repeat_interleave(2, dim=1) for p in (module.q_proj, module.k_proj))
    v = module.v_proj(hidden)[0].view(70, 4, 6)
    mixed = (torch.einsum("thd,shd->hts", q, k).tril() / 8**0.5 @ v.transpose(0, 1)).transpose(0, 1)
    expected = module.o_proj(F.rms_norm(mixed, (6,), module.norm_gain, 1e-6).flatten(1))
    assert_close(module(hidden)[0][0], expected, **CLOSE)


@pytest.mark.parametrize("counts", tiny.HEAD_COUNTS[:4], ids=str)
def test_gated_delta_exports_to_the_stock_qwen_layer(counts):
    module, hidden = layer(**tiny.heads(counts)), torch.randn(2, 70, HIDDEN)
    ours, shape = module.state_dict(), module.shape
    for name in ("v_proj.weight", "v_taps"):
        by_head = ours[name].unflatten(0, (shape.value_heads, -1))
        ours[name] = by_head.repeat_interleave(shape.states // shape.value_heads, dim=0).flatten(0, 1)
    sizes = {
        "num_key_heads": shape.key_heads,
        "num_value_heads": shape.states,
        "key_head_dim": 8,
        "value_head_dim": 6,
    }
    config = Qwen3_5TextConfig(hidden_size=HIDDEN, **{f"linear_{key}": size for key, size in sizes.items()})
    stock = Qwen3_5GatedDeltaNet(config, 0)
    stock.load_state_dict(
        {
            "in_proj_qkv.weight": torch.cat([ours[f"{part}_proj.weight"] for part in "qkv"]),
            "conv1d.weight": torch.cat([ours[f"{part}_taps"] for part in "qkv"])[:, None],
            **{f"in_proj_{part}.weight": ours[f"{part}_proj.weight"] for part in "zab"},
            **{name: ours[name] for name in ("A_log", "dt_bias")},
            "norm.weight": ours["norm_gain"],
            "out_proj.weight": ours["o_proj.weight"],
        }
    )
    assert_close(module(hidden)[0], stock(hidden), **CLOSE)


@pytest.mark.parametrize("mixer", ["gated-delta", "plain"])
@pytest.mark.parametrize("counts", tiny.HEAD_COUNTS, ids=str)
def test_a_scarce_head_serves_a_run_of_consecutive_ones(mixer, counts):
    module, most = layer(mixer=mixer, **tiny.heads(counts)), max(counts)
    spelled_out, shape = layer(mixer=mixer, **tiny.heads([most] * 3)), module.shape
    heads = dict(zip("qkv", counts, strict=True)) | dict.fromkeys("abAd", shape.states)
    spelled_out.load_state_dict(
        {
            name: t.unflatten(0, (count, -1)).repeat_interleave(most // count, dim=0).flatten(0, 1)
            if (count := heads.get(name[0]))
            else t
            for name, t in module.state_dict().items()
        }
    )
    hidden = torch.randn(2, 9, HIDDEN)
    assert_close(module(hidden)[0], spelled_out(hidden)[0], **CLOSE)


@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize("tokens", [1, 9])
def test_fused_kernels_are_called_in_their_own_layout(delta, tokens):
    def kernel(*, q, k, v, g, scale, initial_state, output_final_state, beta=None):
        assert output_final_state and q.shape == (2, tokens, 3, 8) and (beta is not None) == delta
        q, k, v, g, beta = (None if t is None else t.transpose(1, 2) for t in (q * scale, k, v, g, beta))
        output, state = naive(q[:, :, None], k, v, g, beta, initial_state)
        return output[:, :, 0].transpose(1, 2), state

    name = f"{'fused_recurrent' if tokens == 1 else 'chunk'}_{'gated_delta_rule' if delta else 'simple_gla'}"
    given = [t if t is None else t.detach() for t in inputs(tokens, delta, readers=1)]
    assert_close(linear_kernels.fused(SimpleNamespace(**{name: kernel}), *given), naive(*given))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize("tokens", [1, 150])
@torch.no_grad()
def test_a_gpu_agrees_with_the_naive_recurrence(delta, tokens):
    """Through flash-linear-attention, if that is installed."""
    query, key, value, *rest = inputs(tokens, delta, readers=1, device="cuda", size=64)
    expected = naive(query, key, value, *rest)
    assert_close(linear_kernels.mix(query, key, value.bfloat16(), *rest), expected, atol=0.1, rtol=0.05)
