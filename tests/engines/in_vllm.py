"""Run in vLLM's own environment: python in_vllm.py TOKENS.json FOLDER..., or in_vllm.py serve ...

vLLM's CUDA wheel runs here on a CPU. Its loader, model code, scheduler and cache manager are its own, and its
compiled kernels are replaced by those below. Each FOLDER gets vllm.json, or vllm.error.
"""

import gc
import importlib
import json
import os
import sys
import traceback
from pathlib import Path
from unittest.mock import MagicMock

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    TRITON_INTERPRET="1",
    CUDA_VISIBLE_DEVICES="",
    VLLM_NO_USAGE_STATS="1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
)

import torch
import vllm
from torch.nn import functional as F
from vllm.forward_context import get_forward_context
from vllm.platforms.cpu import CpuPlatform


def held(cache, blocks, length):
    return cache[blocks[: -(-length // cache.shape[1])].long()].flatten(0, 1)[:length]


def write_cache(key, value, key_cache, value_cache, slots, *_):
    real = (slots >= 0).nonzero()[:, 0]
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slots[real] // cache.shape[1], slots[real] % cache.shape[1]] = new[real]


def paged_attention(
    *, q, k, v, out, cu_seqlens_q, seqused_k, softmax_scale, window_size, block_table, sinks, softcap, **_
):
    for row, length in enumerate(seqused_k.tolist()):
        rows = slice(*cu_seqlens_q[row : row + 2].tolist())
        query, key, value = (
            t.transpose(0, 1)
            for t in (q[rows], held(k, block_table[row], length), held(v, block_table[row], length))
        )
        key, value = (t.repeat_interleave(len(query) // len(t), dim=0) for t in (key, value))
        visible = torch.ones(query.shape[1], length, dtype=torch.bool).tril(offset := length - query.shape[1])
        visible = visible if window_size[0] < 0 else visible.triu(offset - window_size[0])
        logits = softmax_scale * query @ key.mT
        logits = (softcap * (logits / softcap).tanh() if softcap else logits).where(visible, -torch.inf)
        total = logits.logsumexp(-1, keepdim=True)
        total = total if sinks is None else total.logaddexp(sinks[:, None, None])
        out[rows] = ((logits - total).exp() @ value.where(visible.any(0)[:, None], 0)).transpose(0, 1)


def latent_decode(out, query, cache, scale, block_table, lengths):
    for row, length in enumerate(lengths.tolist()):
        latent = held(cache, block_table[row], length)
        out[row] = (scale * query[row] @ latent.T).softmax(-1) @ latent[:, : out.shape[-1]]


def gated_delta(projected, strength, decay, out, name):
    """For one request. The state is kept on the layer."""
    context = get_forward_context()
    if context.attn_metadata is None:
        return
    layer = context.no_compile_layers[getattr(name, "value", name)]
    taps, heads = layer.conv1d.weight.flatten(1), layer.num_v_heads
    recent, state = vars(layer).get(
        "kept", (torch.zeros_like(taps), torch.zeros(heads, layer.head_k_dim, layer.head_v_dim))
    )
    sizes = [layer.num_k_heads * layer.head_k_dim] * 2 + [heads * layer.head_v_dim]
    for place, token in enumerate(projected):
        recent = torch.cat([recent[:, 1:], token[:, None]], dim=1)
        *pair, value = F.silu((recent * taps).sum(1)).split(sizes)
        pair = (
            each.view(layer.num_k_heads, 1, -1).repeat_interleave(heads // layer.num_k_heads, 0)
            for each in pair
        )
        query, key = (each / (each.square().sum(-1, keepdim=True) + 1e-6).sqrt() for each in pair)
        state = state * (-layer.A_log.exp() * F.softplus(decay[place] + layer.dt_bias)).exp()[:, None, None]
        state = state + strength[place].sigmoid()[:, None, None] * key.mT @ (
            value.view(heads, 1, -1) - key @ state
        )
        out[place] = (query @ state)[:, 0] * layer.head_k_dim**-0.5
    vars(layer)["kept"] = recent, state


def experts(out, inputs, gate_and_up, down, _, __, weights, chosen, *___):
    """With SiLU and no biases."""
    gate, up = (gate_and_up[chosen.long()] @ inputs[:, None, :, None]).chunk(2, dim=2)
    out.copy_(((down[chosen.long()] @ (F.silu(gate) * up))[..., 0] * weights[..., None]).sum(dim=1))


class Kernel:
    """Called as a Triton kernel is, with a grid."""

    def __init__(self, function):
        self._function = function

    def __getitem__(self, _):
        return self._function


def replace_kernels():
    torch.ops._C.init_cpu_memory_env = lambda _: None
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    for module in ("qwen2_vl.image_processing_qwen2_vl", "qwen3_vl.video_processing_qwen3_vl"):
        sys.modules[f"transformers.models.{module}"] = MagicMock()  # they need torchvision

    def backend(_, selected_backend, attn_selector_config, **__):
        module = (
            "mla.cpu_mla.CPUMLABackend"
            if attn_selector_config.use_mla
            else "triton_attn.TritonAttentionBackend"
        )
        return f"vllm.v1.attention.backends.{module}"

    def log_softmax(out, logits, _, ids, *__, **___):
        out.copy_(logits.float().log_softmax(-1).gather(1, ids))

    CpuPlatform.get_attn_backend_cls = classmethod(backend)
    replacements = {
        "v1.attention.backends.triton_attn": {
            "unified_attention": paged_attention,
            "triton_reshape_and_cache_flash": write_cache,
        },
        "v1.worker.gpu.sample.logprob": {
            "_topk_log_softmax_kernel": Kernel(log_softmax),
            "_ranks_kernel": Kernel(lambda out, *_, **__: out.fill_(1)),
        },
        "_cpu_ops": {"mla_decode_kvcache_cpu": latent_decode},
        "model_executor.layers.fused_moe.experts.cpu_moe": {
            "cpu_prepack_moe_weight": lambda weight, _: weight,
            "cpu_fused_moe": experts,
        },
        "model_executor.models.registry": {"_run_in_subprocess": lambda function: function()},
    }
    for module, names in replacements.items():
        vars(importlib.import_module(f"vllm.{module}")).update(names)
    importlib.import_module(
        "vllm.model_executor.layers.mamba.ops.cpu.gdn_attention"
    ).register_cpu_gdn_attention_ops()
    torch.ops.vllm.cpu_gdn_attention_core = gated_delta


def serve(folder, prompts, count, gpus=1):
    """Each request's tokens and their log-probabilities, and the groups of its cache.

    Several prompts run together, in chunks, and then the first runs again with its prefix in the cache.
    """
    together = len(prompts) > 1
    llm = vllm.LLM(
        folder,
        dtype="float32",
        enforce_eager=True,
        max_model_len=256 if together else len(prompts[0]) + count + 1,
        max_num_seqs=len(prompts),
        block_size=16,
        kv_cache_memory_bytes=2**27,
        enable_prefix_caching=together,
        trust_remote_code=True,
        tensor_parallel_size=gpus,
        compilation_config={"custom_ops": ["none"]},
        **{"max_num_batched_tokens": 48, "skip_tokenizer_init": True} if together else {},
    )
    settings = vllm.SamplingParams(
        temperature=0,
        max_tokens=count,
        ignore_eos=True,
        prompt_logprobs=None if together else 0,
        logprobs=0,
        detokenize=False,
    )
    results = llm.generate([{"prompt_token_ids": each} for each in prompts], settings, use_tqdm=False)
    if together:
        results += llm.generate([{"prompt_token_ids": [*prompts[0], 5, 6]}], settings, use_tqdm=False)
    core = llm.llm_engine.engine_core.engine_core
    groups = [
        {
            "page_bytes": sum(group.kv_cache_specs[name].page_size_bytes for name in group.layer_names),
            "block": group.block_size,
            "window": getattr(group.manager_config.params, "sliding_window", None),
        }
        for group in core.scheduler.kv_cache_config.kv_cache_groups
    ]
    if gpus > 1:
        core.shutdown()
    return {"requests": list(map(scored, results)), "groups": groups, "cached": results[-1].num_cached_tokens}


def scored(result):
    tokens = [*result.prompt_token_ids, *result.outputs[0].token_ids]
    scores = [*(result.prompt_logprobs or [None])[1:], *result.outputs[0].logprobs]
    found = [each[token].logprob for token, each in zip(tokens[-len(scores) :], scores, strict=True)]
    return {"tokens": tokens, "log_probabilities": found}


replace_kernels()  # in each worker too, which imports this file

if __name__ == "__main__" and sys.argv[1] == "serve":
    # Only what the stand-in kernels need, and a size for the cache that a GPU's memory would give.
    sys.argv += ["--enforce-eager", "--block-size", "16", "--kv-cache-memory-bytes", str(2**24)]
    sys.argv += ["--compilation-config", json.dumps({"custom_ops": ["none"]})]
    importlib.import_module("vllm.entrypoints.cli.main").main()
elif __name__ == "__main__":
    asked = json.loads(Path(sys.argv[1]).read_text())
    for name in sys.argv[2:]:
        try:
            Path(name, "vllm.json").write_text(json.dumps(serve(name, **asked)))
        except Exception:
            Path(name, "vllm.error").write_text(traceback.format_exc())
        gc.collect()
