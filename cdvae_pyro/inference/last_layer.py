"""A Gaussian posterior over the last layer of the offsets, with u marginalised."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from cdvae_pyro.guides.evidence import EvidenceGuide
from cdvae_pyro.inference.ensemble import Ensemble
from cdvae_pyro.inference.gram import gram
from cdvae_pyro.inference.ranks import Ranks
from cdvae_pyro.inference.sharing import correlation, discount
from cdvae_pyro.inference.shrinkage import likeliest_variance
from cdvae_pyro.models.decoder import in_turn
from cdvae_pyro.models.layers import Column
from cdvae_pyro.terms import CHUNK_ROWS, SAMPLE_ROWS, Batch, Records

#: How many weights of bends, interactions and single arms are solved for.
MOST_MINOR = 300
#: How far one Newton step may move η under a link that bends, and how many may be taken.
LONGEST_STEP, MOST_STEPS = 2.0, 4


@torch.no_grad()
def fit_last_layer(ensemble: Ensemble, records: Records, ranks: Ranks) -> Tensor:
    """Move the last layer to its posterior mode, and return a root R of its covariance R Rᵀ.

    Given the loadings, the offsets are the fixed effects of a mixed model, so generalised least
    squares and the marginal likelihood finish exactly what stochastic gradients leave a little
    short. Rows are unweighted here: weights train the networks, and must not temper a posterior.

    Under lasting confounding, R's last columns are how the mode makes up for an error in that.
    """
    sides = ensemble.model.decoder.sides
    parts = [(k, part) for side in sides for k, part in enumerate(side.last_layer())]
    columns = [column for _, part in parts for column in part]
    weights = torch.cat([layer.weight[..., i] for layer, i in columns], -1).double()
    sizes, learned = [len(c.learned) for c in columns], torch.cat([c.learned for c in columns])

    def marked(which: Callable[[int, list[Column]], bool]) -> Tensor:
        return torch.cat([torch.full_like(c.learned, which(k, p)) for k, p in parts for c in p])

    # An effect that is shrunk even in its intercept, such as a bend, may well be absent. Their
    # intercepts and largest weights take part, and the others stay as training left them.
    minor = marked(lambda k, part: k > 0 and bool(part[0].learned[:1].any()))
    spare = minor.clone()
    spare[np.cumsum([0, *(sum(len(c.learned) for c in part) for _, part in parts[:-1])])] = False
    size = weights.square().mean(0).where(spare, torch.inf)
    kept = size.argsort(descending=True)[: int((~spare).sum()) + MOST_MINOR].sort().values

    # Heads that bend in u are only approximated by this quadratic, so their mode stays put.
    moving = ensemble.model.decoder.linear and isinstance(ensemble.guide, EvidenceGuide)
    for _ in range(MOST_STEPS):
        hessian, gradient, crossed = _quadratic(ensemble, records, weights, kept, ranks)
        natural = gradient[..., None] + hessian @ weights[:, kept, None]
        prior = _likeliest(columns, kept, hessian, natural)
        at_the_mode = _cholesky(hessian, prior)
        if not moving:
            break
        mode = weights.index_copy(1, kept, torch.cholesky_solve(natural, at_the_mode)[..., 0])
        # Where an event was thought all but impossible, the quadratic overshoots by far.
        share = (LONGEST_STEP / _reach(ensemble, records, mode - weights)).clamp(max=1)
        weights = weights.lerp(mode, share[:, None])
        for (layer, output), part in zip(columns, weights.split(sizes, -1), strict=True):
            layer.weight[..., output] = part
        if share.min() == 1:
            break
    responses = -torch.cholesky_solve(crossed, at_the_mode)
    # A main effect's weight that was shrunk away is not known to be 0, only too small to detect.
    undetected = 1 / (hessian.diagonal(dim1=-2, dim2=-1) + 100)
    doubtful = learned & ~minor & marked(lambda k, _: k > 0)
    prior = prior.maximum(undetected * doubtful[kept])
    # The doubts of a minor effect's many weights would add up to far more than their errors.
    factor = _cholesky(hessian, prior.masked_fill(spare[kept], 1e-12))
    root = torch.linalg.solve_triangular(factor.mT, torch.eye(len(kept)).to(factor), upper=True)
    root = torch.cat([root, responses], -1)
    return root.new_zeros(*weights.shape, root.shape[-1]).index_copy(1, kept, root).float()


def _reach(ensemble: Ensemble, records: Records, steps: Tensor) -> Tensor:
    """How far each member's step moves η in nearly all rows, or 0 if the quadratic is exact."""
    if not records.encoding.outcome.link.discrete:
        return steps.new_zeros(len(steps))
    batch = records.batch(next(records.chunks(CHUNK_ROWS // 4, records.sample(CHUNK_ROWS))))
    batch, found = batch.to(steps.device), []
    for view, step in zip(ensemble.views(), steps.float(), strict=True):
        decoded = view.model.decode(batch, {"layer": step[None]})
        moves = decoded.sum(decoded.received, decoded.designs.departures)
        found.append(moves[0, batch.present].abs().quantile(0.999))
    return torch.stack(found).double()


def _likeliest(columns: list[Column], kept: Tensor, hessian: Tensor, natural: Tensor) -> Tensor:
    """The kept weights' prior variances, moved to the peak of the marginal likelihood."""
    variance = torch.cat([layer.variance[..., i] for layer, i in columns], -1).double()
    information, sizes = hessian.diagonal(dim1=-2, dim2=-1), [len(c.learned) for c in columns]
    every = variance.new_zeros(3, *variance.shape)
    # A round costs the cube of the size, so a very wide layer keeps what training found.
    for _ in range(min(8, 10**9 // len(kept) ** 3) * any(c.learned.any() for c in columns)):
        covariance = torch.cholesky_inverse(_cholesky(hessian, variance[:, kept]))
        degrees = (1 - covariance.diagonal(dim1=-2, dim2=-1) / variance[:, kept]).clamp(min=0)
        every[..., kept] = torch.stack([(covariance @ natural)[..., 0] ** 2, information, degrees])
        pairs = zip(columns, every[..., None].split(sizes, -2), strict=True)
        wanted = [likeliest_variance(layer, slice(i, i + 1), *own) for (layer, i), own in pairs]
        variance = torch.cat(wanted, 1)[..., 0]
    return variance[:, kept]


def _cholesky(hessian: Tensor, prior_variance: Tensor) -> Tensor:
    precision = hessian + torch.diag_embed(1 / prior_variance)
    # The sums are float32, so collinear inputs can leave an eigenvalue a hair below zero.
    ridge = torch.diag_embed(precision.diagonal(dim1=-2, dim2=-1))
    for size in (0.0, 1e-7, 1e-6, 1e-5, 1e-4):
        factor, failed = torch.linalg.cholesky_ex(precision + size * ridge)
        if not failed.any():
            break
    return factor


def _quadratic(
    ensemble: Ensemble, records: Records, weights: Tensor, kept: Tensor, ranks: Ranks
) -> list[Tensor]:
    """Each member's Hessian and gradient of the log-likelihood of its training units.

    The third result is that Hessian between the weights and the directions of any confounding.
    """
    (members, size), width = weights.shape, len(kept) + ensemble.model.doubts + 1
    grams = weights.new_zeros(members, width, width)
    folds, views = ensemble.folds(records.panel), ensemble.views()
    # A larger panel's posterior is that of a sample, which is already far narrower than u's.
    if records.panel.columns.cluster is not None:
        for member, view in enumerate(views):
            grams[member] = _clustered_gram(view, records, folds != member, kept)
    else:
        chunks = records.chunks(100 * CHUNK_ROWS // size, records.sample(10 * SAMPLE_ROWS))
        for units in ranks.share(list(chunks)):
            batch = records.batch(units).to(weights.device)
            for member, view in enumerate(views):
                if len(own := np.flatnonzero(folds[units] != member)):
                    some = batch.take(torch.tensor(own, device=weights.device))
                    grams[member] += gram(_whitened(view, some, kept).flatten(0, 1))
        ranks.add(grams)
    top = grams[:, : len(kept)]
    return [top[..., : len(kept)], top[..., -1], top[..., len(kept) : -1]]


def _clustered_gram(member: Ensemble, records: Records, trains: np.ndarray, kept: Tensor) -> Tensor:
    """The products of a member's training rows, with their clusters' shocks integrated out."""
    sides, device, found = len(member.model.decoder.sides), kept.device, []
    for units in records.chunks(CHUNK_ROWS, records.sample(2 * SAMPLE_ROWS)):
        batch = records.batch(units)
        cell = (sides * records.cells[records.rows(units)[0], None] + torch.arange(sides)).flatten(
            1
        )
        own = torch.from_numpy(trains[units])[:, None].expand_as(cell)
        rows = _whitened(member, batch.to(device), kept).cpu()
        found.append([x[rows.any(-1)] for x in (rows, cell, own)])
    rows, cell, own = map(torch.cat, zip(*found, strict=True))
    rho, rows = correlation(cell, rows[:, -1]), rows[own]
    cell = cell[own].unique(return_inverse=True)[1]
    sizes = cell.bincount()[:, None].double()
    sums = sizes.new_zeros(len(sizes), rows.shape[1]).index_add(0, cell, rows.double())
    products = torch.stack([gram(part.double()) for part in rows.split(CHUNK_ROWS)]).sum(0)
    return (products - gram(sums * (discount(sizes, rho) / sizes).sqrt())).to(device) / (1 - rho)


def _whitened(member: Ensemble, batch: Batch, kept: Tensor) -> Tensor:
    """The design, any doubts and the residual side by side, with u's correlation taken out."""
    doubts = member.model.doubts
    decoded = member.model.decode(batch, {"doubt": torch.eye(doubts).to(batch.spread)})
    belief = EvidenceGuide(member.model).belief(batch, decoded.observed, "all")
    sides, scaled = decoded.sides, []
    for k, side in enumerate(sides):
        precision = belief.precision[:, k :: len(sides)]
        factors = [precision, *(precision * c[..., None] for c in side.contrasts(decoded.received))]
        for factor, design in zip(factors, side.designs.matrices(), strict=True):
            own = factor * design
            scaled.append(in_turn([own if s is side else own.new_zeros(()) for s in sides], -2))
    if moves := [s.sum(s.received, list(s.moves)) for s in sides if s.moves is not None]:
        scaled.append(belief.precision * in_turn(moves).permute(1, 2, 0))
    design = torch.cat([*scaled, belief.residual()], -1)
    if len(kept) + doubts + 1 < design.shape[-1]:
        design = torch.cat([design[..., kept], design[..., -doubts - 1 :]], -1)
    return belief.filter.whitened(design)
