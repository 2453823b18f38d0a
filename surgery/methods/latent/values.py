"""Each head's values, solved again on what that head gathers from the latent.

The latent is chosen under one covariance of the inputs. But each head attends to its own sort of token and
averages them in its own way, so the best reading of the latent differs by head.
"""

from dataclasses import replace

import torch
from torch.nn import functional as F

from surgery.architecture.weights import AttentionWeights
from surgery.methods.fit.algebra import regularised
from surgery.methods.latent.compression import Compressed
from surgery.methods.sampled_queries import SampledQueries
from surgery.methods.statistics import AttentionStatistics

# The values from the covariance count as this many sampled queries for each dimension of the latent.
PRIOR_QUERIES = 5


def refit_values(
    latent: Compressed,
    fitted: AttentionWeights,
    statistics: AttentionStatistics,
    sampled_queries: SampledQueries,
    with_bias: bool,
) -> Compressed:
    """`fitted` is the latent as ordinary heads, whose attention gathers it."""
    size, heads = len(latent.down), torch.arange(len(fitted.q))
    own, cross = sampled_queries.moments(fitted, heads, latent.down[None])  # of the latent, followed by a 1
    values = torch.cat([latent.values, latent.value_bias[..., None]], dim=-1)
    missed, free = cross - values @ own, size + 1 if with_bias else size
    queries = sum(len(sample.rows) for sample in sampled_queries.samples)
    covariance = F.pad(latent.down @ statistics.key_covariance @ latent.down.T, (0, 1) * 2)
    prior = covariance * (PRIOR_QUERIES * size / queries)
    for head, energy in enumerate(statistics.value_energy):  # in turn, since each matrix may be large
        normal = regularised((own[head] + energy * prior)[:free, :free], 1e-6)
        values[head, :, :free] += torch.linalg.solve(normal, missed[head, :, :free], left=False)
    return replace(latent, values=values[..., :-1], value_bias=values[..., -1])
