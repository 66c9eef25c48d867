"""Corrections for what the rows of one cluster share in one period, which training ignores.

Such rows form a *cell*. Their errors are taken to have one correlation, as under a common shock.
"""

import torch
from torch import Tensor

from cdvae_pyro.inference.ensemble import Ensemble
from cdvae_pyro.terms import Records

#: What a propensity's departures from the overall shares may be multiplied by.
SCALES = torch.linspace(0, 1, 6)


def correlation(cell: Tensor, errors: Tensor) -> float:
    """That of two rows' errors in one cell."""
    cell = cell.unique(return_inverse=True)[1]
    sums, sizes, squares = cell.bincount(errors.double()), cell.bincount(), errors.double() ** 2
    pairs = (sizes * (sizes - 1)).sum() * squares.mean()
    return float(((sums @ sums - squares.sum()) / (pairs + 1e-30)).clamp(0, 0.95))


def discount(sizes: Tensor, rho: float) -> Tensor:
    """The share of a cell's information about its own mean that this correlation takes away."""
    return sizes * rho / (1 - rho + sizes * rho)


def decorrelated(cell: Tensor, errors: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """Errors and ``(row, column)`` regressors, less as much of their cells' means as is shared."""
    cell, both = cell.unique(return_inverse=True)[1], torch.cat([errors[:, None], columns], 1)
    sizes = cell.bincount().to(both)
    means = both.new_zeros(len(sizes), both.shape[1]).index_add(0, cell, both) / sizes[:, None]
    both = (
        both
        - (means * (1 - (1 - discount(sizes, correlation(cell, errors))[:, None]) ** 0.5))[cell]
    )
    return both[:, 0], both[:, 1:]


@torch.no_grad()
def temper_propensity(ensemble: Ensemble, records: Records) -> None:
    """Shrink the propensity by as much as held-out clusters call for.

    A few decisions that many rows repeat look like many decisions, so it learns their accidents.
    """
    named = ensemble.model.propensity.named_parameters()
    learned = {own: own.clone() for name, own in named if not name.startswith("representation")}
    views, chunks = ensemble.views(), ensemble.unseen(records, records.sample())
    held_out = [(views[member].model.propensity, records.batch(units)) for member, units in chunks]

    def fit(scale: Tensor) -> Tensor:
        for parameter, value in learned.items():
            parameter.copy_(scale * value)
        rows = (law(batch).log_prob(batch.treatment)[0, batch.assigned] for law, batch in held_out)
        return torch.cat(list(rows)).sum() / records.shared_treatment

    fit(torch.stack([fit(scale) for scale in SCALES]).softmax(0) @ SCALES)
