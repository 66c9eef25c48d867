"""A Gaussian posterior over the last layer of the offsets, with u marginalised."""

import itertools

import numpy as np
import torch
from torch import Tensor

from cdvae_pyro.guides.evidence import EvidenceGuide
from cdvae_pyro.inference.ensemble import Ensemble
from cdvae_pyro.inference.ranks import Ranks
from cdvae_pyro.terms import Batch, Records

#: About how many numbers a chunk's design holds.
DESIGN_SIZE = 2_000_000
#: A larger panel's posterior is that of a sample this size, which is already far narrower than u's.
MOST_ROWS = 1_000_000
#: The least prior variance of an effect's weight, as a share of its sampling variance, and a cap.
UNDETECTED, LARGEST_UNDETECTED = 0.5, 0.01


@torch.no_grad()
def fit_last_layer(ensemble: Ensemble, records: Records, ranks: Ranks) -> Tensor:
    """Move the last layer to its posterior mode, and return a root R of its covariance R Rᵀ.

    Given the loadings, the offsets are the fixed effects of a mixed model, so generalised least
    squares finishes exactly what stochastic gradients leave a little short. Rows are unweighted
    here: weights train the networks, and must not temper a posterior.
    """
    baseline, *effects = ensemble.model.decoder.last_layer()
    columns = list(itertools.chain(baseline, *effects))
    weights = torch.cat([layer.weight[..., i] for layer, i in columns], -1).double()
    variance = torch.cat([layer.variance[..., i] for layer, i in columns], -1)
    learned = torch.cat([layer.learned[:, i] for layer, i in columns])
    sizes = [layer.weight.shape[1] for layer, _ in columns]
    in_effect = torch.arange(sum(sizes), device=learned.device) >= sum(sizes[: len(baseline)])
    hessian, gradient = _quadratic(ensemble, records, weights, ranks)
    prior = variance.double()
    pull = (gradient - weights / prior)[..., None]
    step = torch.cholesky_solve(pull, _cholesky(hessian, prior))[..., 0]
    # Heads that bend in u are only approximated by this quadratic, so their mode stays put.
    if ensemble.model.decoder.linear and isinstance(ensemble.guide, EvidenceGuide):
        parts = (weights + step).split(sizes, -1)
        for (layer, output), part in zip(columns, parts, strict=True):
            layer.weight[..., output] = part
    # A weight that was shrunk away is not known to be 0, only to be too small to detect.
    information = hessian.diagonal(dim1=-2, dim2=-1)
    undetected = (UNDETECTED / information).clamp(max=LARGEST_UNDETECTED)
    prior = torch.where(learned & in_effect, prior.maximum(undetected), prior)
    factor = _cholesky(hessian, prior)
    identity = torch.eye(len(learned)).to(factor)
    return torch.linalg.solve_triangular(factor.mT, identity, upper=True).float()


def _cholesky(hessian: Tensor, prior_variance: Tensor) -> Tensor:
    precision = hessian + torch.diag_embed(1 / prior_variance)
    # The sums are float32, so collinear inputs can leave an eigenvalue a hair below zero.
    ridge = torch.diag_embed(precision.diagonal(dim1=-2, dim2=-1))
    for size in (0.0, 1e-7, 1e-6, 1e-5, 1e-4):
        factor, failed = torch.linalg.cholesky_ex(precision + size * ridge)
        if not failed.any():
            break
    return factor


def _quadratic(ensemble: Ensemble, records: Records, weights: Tensor, ranks: Ranks) -> list[Tensor]:
    """Each member's Hessian and gradient of the log-likelihood of its training units."""
    members, size = weights.shape
    grams = weights.new_zeros(members, size + 1, size + 1)
    folds, views = ensemble.folds(records.panel), ensemble.views()
    for units in ranks.share(list(records.chunks(DESIGN_SIZE // size, records.sample(MOST_ROWS)))):
        batch = records.batch(units).to(weights.device)
        for member, view in enumerate(views):
            if len(own := np.flatnonzero(folds[units] != member)):
                rows = _whitened(
                    view, batch.take(torch.tensor(own, device=weights.device))
                ).flatten(0, 1)
                grams[member] += rows.T @ rows
    ranks.add(grams)
    return [grams[:, :-1, :-1], grams[:, :-1, -1]]


def _whitened(member: Ensemble, batch: Batch) -> Tensor:
    """The design and the residual, ``(unit, time, weight + 1)``, with u's correlation taken out."""
    decoded = member.model.decode(batch)
    belief = EvidenceGuide(member.model).belief(batch, decoded.observed, "all")
    factors = [belief.precision * c[..., None] for c in decoded.contrasts(batch.treatment)]
    pairs = zip([belief.precision, *factors], decoded.designs(), strict=True)
    scaled = [factor * design.view(design.shape[-3:]) for factor, design in pairs]
    return belief.filter.whitened(torch.cat([*scaled, belief.residual()], -1))
