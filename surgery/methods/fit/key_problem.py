"""The error of the logits when heads share a key, with or without RoPE, and the two solves that lower it.

In a complex basis, RoPE multiplies each dimension of a key by a unit number r(Δ). A head's logit
qᴴ diag(r) k becomes qᴴ M diag(r) B f, where f stacks the group's keys, B makes the shared key and M is
folded into the head's queries. Averaging over the distances at which the head really attends turns
diag(r) A diag(r)ᴴ into the elementwise product of A with a kernel, so that the best M for a given B, and
the best B for given Ms, are both linear solves. Frequencies mix only as far as those distances allow.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from surgery.architecture.weights import AttentionWeights
from surgery.methods.fit.algebra import regularised
from surgery.methods.statistics import AttentionStatistics

# Keys are cached in 16 bits. This much noise keeps M from relying on differences that they cannot hold.
KEY_NOISE = 1e-6


@dataclass(frozen=True)
class KeyProblem:
    """Batched as [groups, query heads in a group, ...], with 1 for what a group's heads share."""

    query_moment: Tensor  # [.., head_dim, head_dim]
    distance_kernel: Tensor  # [.., head_dim, head_dim]
    anchor_kernel: Tensor  # [.., 2 head_dim, 2 head_dim]
    own_keys: Tensor  # [query heads in a group]: which of the group's keys each reads
    covariance: Tensor  # [groups, features, features]
    anchors: Tensor  # [groups, features, 2]
    channels: Tensor  # for each dimension of the shared key, the head's dimension of the same frequency
    # [.., dimensions of the shared key]: what rounding in the cache adds to the kernels' diagonals
    rounding: Tensor | None = None

    @property
    def head_dim(self) -> int:
        return self.query_moment.shape[-1]

    def strongest_head(self) -> Tensor:
        """The B that keeps the key of the head whose logits matter most."""
        return self._unshared()[self._source_variance().argmax(dim=1)]

    def kept_variance(self, sharing: Tensor, mixing: Tensor) -> Tensor:
        """The variance of each head's new logits, as a share of its old."""
        keys = self._rotary_shared * (sharing @ self.covariance @ sharing.mH)[:, None]
        new = (self.query_moment.mT * (mixing @ keys @ mixing.mH)).sum(dim=(2, 3)).real
        return new / (self._source_variance() + 1e-60)

    def logit_errors(self, sharing: Tensor, mixing: Tensor) -> Tensor:
        """Each head's squared logit error, without the anchor terms."""
        cross = self._rotary_cross * self._own_rows(self.covariance @ sharing.mH)
        agreement = (self.query_moment.mT * (cross @ mixing.mH)).sum(dim=(2, 3)).real
        return (self._source_variance() * (1 + self.kept_variance(sharing, mixing)) - 2 * agreement).clamp(
            min=0
        )

    def best_mixing(self, sharing: Tensor) -> Tensor:
        with_shared = self.covariance @ sharing.mH
        shared_anchors = (sharing @ self.anchors)[:, None]
        own = self._rotary_shared * (sharing @ with_shared)[:, None]
        own = regularised(own, KEY_NOISE) + _anchor_moment(
            self._anchor_shared, shared_anchors, shared_anchors
        )
        cross = self._rotary_cross * self._own_rows(with_shared)
        cross = cross + _anchor_moment(self._anchor_cross, self._own_rows(self.anchors), shared_anchors)
        return torch.linalg.solve(regularised(own, 1e-9), cross, left=False)

    def best_sharing(self, mixing: Tensor) -> Tensor:
        cross = mixing.mH @ self.query_moment
        own = cross @ mixing
        normal = regularised((self._rotary_shared.conj() * own).sum(dim=1), 1e-9)
        by_key = (self._rotary_cross.mT * cross).unflatten(1, (int(self.own_keys[-1]) + 1, -1)).sum(dim=2)
        sharing = torch.linalg.solve(normal, by_key.transpose(1, 2).flatten(2))

        # The last two features move the shared key's anchors, penalised by the variance that they add.
        anchor_normal = (self._anchor_shared.conj() * own.tile(2, 2)).sum(dim=1)
        wanted = ((self._anchor_cross.mT * cross.tile(2, 2)) @ _stacked(self._own_rows(self.anchors))).sum(
            dim=1
        )
        wanted = wanted - anchor_normal @ _stacked(sharing @ self.anchors[:, :-2])
        price = torch.einsum("gjk,gab->gjakb", self.covariance[:, -2:, -2:], normal).reshape_as(anchor_normal)
        shift = torch.linalg.solve(regularised(anchor_normal + price, 1e-6), wanted)
        return torch.cat([sharing, shift.view(len(sharing), 2, -1).mT], dim=-1)

    def _unshared(self) -> Tensor:
        """For each query head, the B that keeps its own key: [heads, head_dim, features]."""
        return self._own_rows(self.covariance.new_ones(1, self.covariance.shape[-1]).diag_embed())[0]

    def _source_variance(self) -> Tensor:
        keys = self._own_rows(self.covariance) @ self._unshared().mH
        return (self.query_moment.mT * self.distance_kernel * keys).sum(dim=(2, 3)).real

    def _own_rows(self, by_feature: Tensor) -> Tensor:
        return by_feature[:, :-2].unflatten(1, (-1, self.head_dim))[:, self.own_keys]

    @cached_property
    def _rotary_cross(self) -> Tensor:
        """The distance kernel between a head's dimensions and the shared key's."""
        return self.distance_kernel[..., self.channels]

    @cached_property
    def _rotary_shared(self) -> Tensor:
        return self._with_rounding(self._rotary_cross[..., self.channels, :])

    @property
    def _anchor_channels(self) -> Tensor:
        return torch.cat([self.channels, self.channels + self.head_dim])

    @cached_property
    def _anchor_cross(self) -> Tensor:
        return self.anchor_kernel[..., self._anchor_channels]

    @cached_property
    def _anchor_shared(self) -> Tensor:
        return self._with_rounding(self._anchor_cross[..., self._anchor_channels, :])

    def _with_rounding(self, kernel: Tensor) -> Tensor:
        """Of an anchor kernel, only the later tokens' half gets it."""
        if self.rounding is None:
            return kernel
        return kernel + F.pad(self.rounding, (0, kernel.shape[-1] - len(self.channels))).diag_embed()


def _anchor_moment(kernel: Tensor, left: Tensor, right: Tensor) -> Tensor:
    products = kernel * (_stacked(left) @ _stacked(right).mH)
    return products.unflatten(-1, (2, -1)).sum(dim=-2).unflatten(-2, (2, -1)).sum(dim=-3)


def _stacked(anchors: Tensor) -> Tensor:
    """[..., head_dim, 2] to one column, [..., 2 head_dim, 1]."""
    return anchors.mT.flatten(-2)[..., None]


def pose(
    weights: AttentionWeights, statistics: AttentionStatistics, groups: int, basis: Tensor
) -> tuple[KeyProblem, Tensor]:
    """The problem, and the features' weights: [groups, features, inputs]."""
    covariance, anchors = statistics.key_covariance, statistics.anchors
    # The two lowest-variance linear functions of the input that are 1 at one anchor and 0 at the other.
    whitened = torch.linalg.solve(regularised(covariance, 1e-3), anchors.T).T
    detectors = torch.linalg.solve(regularised(whitened @ anchors.T, 1e-9), whitened)
    keys = weights.k.unflatten(0, (groups, -1))
    real = torch.cat([keys.flatten(1, 2), detectors.expand(groups, -1, -1)], dim=1)

    def to_complex(rows: Tensor) -> Tensor:
        heads = rows[:, :-2].unflatten(1, keys.shape[1:3]).to(basis)
        return torch.cat([(basis @ heads).flatten(1, 2), rows[:, -2:].to(basis)], dim=1)

    def by_group(per_head: Tensor) -> Tensor:
        return per_head.unflatten(0, (groups, -1))

    problem = KeyProblem(
        query_moment=by_group(regularised(basis @ statistics.query_moment.to(basis) @ basis.mH, 1e-4)),
        distance_kernel=by_group(statistics.distance_kernel),
        anchor_kernel=by_group(statistics.anchor_kernel),
        own_keys=torch.arange(keys.shape[1]).repeat_interleave(len(weights.q) // weights.kv_heads),
        covariance=to_complex(to_complex(real @ covariance @ real.mT).mH),
        anchors=to_complex(real @ anchors.T),
        channels=torch.arange(weights.head_dim, device=basis.device),
    )
    return problem, to_complex(real)


def rotary_basis(pairs: int, size: int, device: torch.device) -> Tensor:
    """The unitary matrix that takes each rotated pair (x, y) to x + iy and x - iy, and leaves the rest."""
    one_pair = torch.tensor([[1, 1j], [1, -1j]], dtype=torch.complex128, device=device) / 2**0.5
    rotated = torch.kron(one_pair, torch.eye(pairs, device=device))
    return torch.block_diag(rotated, torch.eye(size - 2 * pairs, device=device))
