"""Making the members agree on the mean effects, with each other and with the doubly robust ones."""

from dataclasses import replace
from itertools import accumulate, product

import numpy as np
import torch
from torch import Tensor

from cdvae_pyro.queries.averages import Sides, gather
from cdvae_pyro.queries.posterior import Posterior
from cdvae_pyro.terms import CHUNK_ROWS, Records
from cdvae_pyro.terms.contrasts import standard_contrasts
from cdvae_pyro.terms.spikes import find_spikes

#: With fewer, an average's error is not to be trusted, and no slope can say how to meet it.
FEWEST_EVENTS = 20


@torch.no_grad()
def agree(posterior: Posterior, records: Records, leash: float) -> Tensor:
    """Move each member's intercepts of the effects, and return the last layers' new roots.

    Members that differed in their mean would rank units by fold. For each standard contrast, their
    common mean is kept within ``leash`` standard errors of the doubly robust average: it is the
    more precise of the two, but it trusts quiet rows most and is only as right as the likelihood
    (limited translation, Efron and Morris 1971). What separated the members, and the two means,
    stays in the posterior as variance. With clusters, which may share more than the model knows,
    the mean is no more certain than that average.
    """
    units, asked, averages = records.sample(2 * CHUNK_ROWS), list[tuple[Sides, Tensor]](), []
    contrasts = standard_contrasts(records.encoding.treatment)
    rows, scores = gather(posterior, records, [contrast.sides for contrast in contrasts], units)
    ordinary = ~np.isin(rows, find_spikes(records.panel))
    discrete = records.encoding.outcome.link.discrete
    for contrast, own in zip(contrasts, (each.take(ordinary) for each in scores), strict=True):
        if (
            not own.obstacle(contrast.names)
            and (not discrete or _events(own.outcome[own.supported]) >= FEWEST_EVENTS)
            and np.isfinite(average := own.terms("all").average()).all()
        ):
            used = torch.zeros(len(records.panel), dtype=torch.bool)
            used[rows[ordinary][own.supported]] = True
            asked.append((contrast.sides, used))
            averages.append(average[:2])
    if not asked:
        return posterior.roots
    robust, error = torch.tensor(averages).double().T
    found = _means(posterior, records, units, asked)
    means, slopes = found[..., 0], found[..., 1:]
    if not found.isfinite().all() or not slopes.any(-1).all():
        return posterior.roots
    gap = robust - means.mean(0)
    common = means.mean(0) + gap.sign() * (gap.abs() - leash * error).nan_to_num().clamp(min=0)

    # The intercepts move as their posterior would, had it seen those means.
    parts = posterior.ensemble.model.decoder.sides[0].last_layer()
    at = list(accumulate(sum(len(column.layer.family) for column in part) for part in parts[:-1]))
    layer_only = [posterior.roots.shape[-1] - posterior.ensemble.model.doubts]
    roots, responses = posterior.roots.double().tensor_split(layer_only, -1)
    reach = roots[:, at] @ roots[:, at].mT @ slopes.mT
    gain = reach @ torch.linalg.pinv(slopes @ reach, hermitian=True)
    moves = gain @ (common - means)[..., None]
    for ((layer, output), *_), move in zip(parts[1:], moves[..., 0].T, strict=True):
        layer.weight[:, 0, output] += move
    doubt = means.var(0, correction=0) + (robust - common) ** 2 * float(np.isfinite(leash))
    if records.panel.columns.cluster is not None:
        doubt = doubt.maximum(error**2 - _variances(posterior, records, units, asked))
    kept = roots.any(-1).any(0)
    added = roots.new_zeros(*roots.shape[:2], len(doubt))
    added[:, at] = gain * doubt.sqrt()
    wider = torch.cat([roots, added], -1)[:, kept]
    # The symmetric root, under which one draw of noise moves all members alike.
    sizes, axes = torch.linalg.eigh(wider @ wider.mT)
    roots[:, kept] = (axes * sizes.clamp(min=0).sqrt()[:, None]) @ axes.mT
    return torch.cat([roots, responses], -1).float()


def _events(outcomes: np.ndarray) -> int:
    """How many of these whole numbers are not the commonest."""
    return len(outcomes) - int(np.unique(outcomes, return_counts=True)[1].max())


def _variances(
    posterior: Posterior, records: Records, units: np.ndarray, asked: list[tuple[Sides, Tensor]]
) -> Tensor:
    """The posterior variance of each contrast's mean over its rows, by 100 draws."""
    totals = torch.zeros(100, len(asked), dtype=torch.float64)
    for chunk, shares in posterior.chunks(records, "all", len(totals), 0, units):
        rows, present = records.rows(chunk)
        for (own, drawn), (k, (sides, used)) in product(shares, enumerate(asked)):
            effects = drawn.effect((sides[0], sides[1])).where(present & used[rows], 0)
            totals[own, k] += effects.sum((1, 2)) / used.sum()
    return totals.var(0)


def _means(
    posterior: Posterior, records: Records, units: np.ndarray, asked: list[tuple[Sides, Tensor]]
) -> Tensor:
    """Each member's mean of each contrast over its rows, then its slope in each intercept."""
    count = len(posterior.roots)
    kind, step = records.encoding.treatment, 0.01 * records.encoding.outcome.spread
    effects = len(posterior.ensemble.model.decoder.sides[0].last_layer()) - 1
    totals = torch.zeros(count, len(asked), 1 + effects, dtype=torch.float64)
    for chunk in records.chunks(CHUNK_ROWS, units):
        rows, present = records.rows(chunk)
        at_the_mode = posterior.drawn(records, chunk, "all", 4 * count, 0, certain=True)
        for member, (_, drawn) in enumerate(at_the_mode):
            for k, (sides, used) in enumerate(asked):
                for sign, side in zip((1, -1), sides, strict=True):
                    outcome, value = drawn.under(side), side.of(kind, drawn.batch.treatment)
                    slope = (replace(outcome, eta=outcome.eta + step).mean - outcome.mean).mean(0)
                    contrasts = drawn.decoded.contrasts(kind.basis(value))
                    found = torch.stack(
                        [outcome.mean.mean(0), *(100 * slope * c for c in contrasts)]
                    )
                    total = found.where(present & used[rows], 0).sum((1, 2), dtype=torch.float64)
                    totals[member, k] += sign * total / used.sum()
    return totals
