"""Put Q/K norms back around queries and keys that were fitted as if the norms were fixed scales."""

from dataclasses import replace

from torch import Tensor

from surgery.architecture.weights import AttentionWeights, HeadNorm

# A dimension whose gain is below this share of the RMS gain stays much as it was. Dividing by such a gain
# would make it outweigh all others inside the norm.
SMALL_GAIN = 0.1


def with_norms(fitted: AttentionWeights, source: AttentionWeights, moment: Tensor) -> AttentionWeights:
    """`source` has its heads in the order of `fitted`, and `moment` is its inputs' second moment."""
    if source.q_norm is None or source.k_norm is None:
        return fitted
    q, q_norm = _unfolded(fitted.q, source.q, source.q_norm, moment)
    k, k_norm = _unfolded(fitted.k, source.k, source.k_norm, moment)
    return replace(fitted, q=q, k=k, q_norm=q_norm, k_norm=k_norm)


def _unfolded(wanted: Tensor, old: Tensor, norm: HeadNorm, moment: Tensor) -> tuple[Tensor, HeadNorm]:
    """Weights and a norm that fold into `wanted`, as nearly as the norm's layout allows."""

    def by_group(per_head: Tensor) -> Tensor:
        return per_head.unflatten(0, (len(wanted), -1))

    rows, size = norm.standardised(old, moment)
    gains = by_group(norm.gain.expand(len(old), -1))
    new = norm.for_heads(gains.square().mean(dim=1).sqrt().copysign(gains[:, 0]))
    rows, gain = by_group(rows).mean(dim=1), new.gain[..., None]
    missing = wanted - gain * rows
    if norm.bias is not None:
        missing[..., -1] -= norm.bias
    rows = rows + missing * gain / gain.square().maximum(SMALL_GAIN**2 * gain.square().mean() + 1e-60)
    # The norm will divide by the new rows' size, which the gain gives back.
    rows, lost = norm.standardised(rows * size.mean(), moment)
    lost = lost[..., 0] / size.mean()
    return rows * size.mean(), replace(new, gain=new.gain * (lost.mean() if norm.shared else lost))
