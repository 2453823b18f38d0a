"""Reach into a stock model's heads.

Written from transformers' modelling code, apart from the package's own unpacking, to check it.
"""

import torch

from tests.tiny import HEADS


def attention_modules(model):
    fused_or_first = "c_attn", "query_key_value", "qkv_proj", "q_proj"
    return [module for module in model.modules() if any(hasattr(module, name) for name in fused_or_first)]


def projections(module):
    """Writable views of (Q, K, V) weights and biases as [heads, head_dim, inputs], and of O."""
    if hasattr(module, "c_attn"):
        fused = module.c_attn.weight.data.T, module.c_attn.bias.data[:, None]
        parts = [t.unflatten(0, (3, HEADS, -1)).unbind(0) for t in fused]
        return parts, module.c_proj.weight.data.T.unflatten(1, (HEADS, -1))
    if hasattr(module, "query_key_value"):
        fused = module.query_key_value.weight.data, module.query_key_value.bias.data[:, None]
        parts = [t.unflatten(0, (HEADS, 3, -1)).unbind(1) for t in fused]
    elif hasattr(module, "qkv_proj"):
        parts = [module.qkv_proj.weight.data.unflatten(0, (3, HEADS, -1)).unbind(0)]
    else:
        linears = module.q_proj, module.k_proj, module.v_proj
        parts = [[linear.weight.data.unflatten(0, (-1, module.head_dim)) for linear in linears]]
        if module.q_proj.bias is not None:
            parts.append([linear.bias.data.view(-1, module.head_dim, 1) for linear in linears])
    output = next(getattr(module, name) for name in ("o_proj", "dense", "out_proj") if hasattr(module, name))
    return parts, output.weight.data.unflatten(1, (HEADS, -1))


def attention_views(model):
    return map(projections, attention_modules(model))


def norm(module, part):
    return getattr(module, f"{part}_norm", None) or getattr(module, f"{part}_layernorm", None)


def own_gains(module, part):
    """A writable gain for each head, or none if they share one or have no norm."""
    found = norm(module, part)
    if hasattr(found, "norms"):
        return [each.weight.data for each in found.norms]
    if found is None or found.weight.numel() == module.head_dim:
        return []
    return list(found.weight.data.view(HEADS, -1))


def kv_views(model):
    """Everything that has an entry for each K/V head."""
    for module in attention_modules(model):
        yield own_gains(module, "k")
        yield from (heads for _, *kv in projections(module)[0] for heads in kv)


def repeat_heads(model, groups):
    """Make an MHA model what a GQA model expands to: each run of K/V heads holds copies of one."""
    for heads in kv_views(model):
        for index, head in enumerate(heads):
            head.copy_(heads[index - index % (HEADS // groups)])
    return model


def disguise_heads(model):
    """Shuffle an MHA model's heads and give each a basis of its own, as far as its function survives."""
    torch.manual_seed(2)
    rotary = getattr(model.base_model, "rotary_emb", None)
    pairs = 0 if rotary is None else len(next(rotary.buffers()))

    def invertible(size):
        return torch.linalg.qr(torch.randn(HEADS, size, size)).Q * (0.5 + torch.rand(HEADS, 1, size))

    for module in attention_modules(model):
        parts, o = projections(module)
        head_dim, order = o.shape[-1], torch.tensor([2, 0, 3, 1])
        # Only a complex factor for each pair commutes with RoPE.
        turn = torch.polar(0.5 + torch.rand(HEADS, pairs), 6 * torch.rand(HEADS, pairs))
        a, b = turn.real.diag_embed(), turn.imag.diag_embed()
        turned = torch.cat([torch.cat([a, -b], dim=2), torch.cat([b, a], dim=2)], dim=1)
        keys = torch.stack(list(map(torch.block_diag, turned, invertible(head_dim - 2 * pairs))))
        values = invertible(head_dim)
        if model.config.model_type in ("cohere", "glm4"):
            neighbours = torch.cat(
                [torch.arange(2 * pairs).view(2, -1).T.flatten(), torch.arange(2 * pairs, head_dim)]
            )
            keys = keys[:, neighbours][..., neighbours]
        same, clipped = torch.eye(head_dim).expand_as(keys), getattr(model.config, "clip_qkv", None)
        keys, values = same if clipped or norm(module, "k") else keys, same if clipped else values
        for q, k, v in parts:
            for heads, change in ((q, keys.inverse().mT), (k, keys), (v, values)):
                heads.copy_((change @ heads)[order])
        o.copy_(torch.einsum("nhd,hde->nhe", o, values.inverse())[:, order])
        if hasattr(module, "sinks"):
            module.sinks.data = module.sinks.data[order]
        for gains in filter(None, (own_gains(module, part) for part in "qk")):
            for gain, moved in zip(gains, torch.stack(gains)[order], strict=True):
                gain.copy_(moved)
    return model
