"""The distribution of a row's treatments: a cell, and then each dose that is given in it."""

import math
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import product
from typing import Self

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch.quasirandom import SobolEngine

from cdvae_pyro.terms.dose import DoseScale
from cdvae_pyro.terms.treatment import Factor, Treatment


def couplings(kind: Treatment, i: int) -> list[Factor]:
    """What a dose may depend on within its row: the others' arms, and the doses before it."""
    return [(j, arm) for j, arm in kind.mains if (j != i if arm > 0 else j < i)]


def dose_outputs(kind: Treatment) -> dict[int, slice]:
    """Where each dose's location, log scale and :func:`couplings` stand in a predictor."""
    found, start = {}, len(kind.discrete)
    for i in kind.doses:
        found[i] = slice(start, start := start + 2 + len(couplings(kind, i)))
    return found


@cache
def _normal_rule(count: int, doses: int) -> tuple[Tensor, Tensor]:
    """A power of two of ``(node, dose)`` standard normal errors, and their weights.

    Gauss's nodes, or a grid's, have too few values of each dose to follow its bends. Sobol's all
    differ, and are spread wider than the normal so that they reach its tails.
    """
    uniform = SobolEngine(doses).draw(count, dtype=torch.float32) + 0.5 / count
    narrow = torch.special.ndtri(uniform)
    nodes = 1.4 * narrow
    return nodes, ((narrow**2 - nodes**2).sum(1) / 2).softmax(0)


class TreatmentLaw(TorchDistribution):
    """Cells follow a multinomial logit, and a dose's normal score is normal.

    Parameters
    ----------
    predictor : ``(..., output)``
        The log odds of each discrete term of the basis, then the :func:`dose_outputs`.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012

    def __init__(self, kind: Treatment, predictor: Tensor) -> None:
        self.kind, self.predictor = kind, predictor
        #: How many uniform numbers :meth:`icdf` takes for a row.
        self.noise_shape = (1 + len(kind.doses),)
        super().__init__(predictor.shape[:-1], torch.Size(kind.event_shape), validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, len(self.event_shape))

    def expand(self, batch_shape: torch.Size, _instance: None = None) -> Self:  # type: ignore[override]
        if batch_shape == self.batch_shape:
            return self
        return type(self)(self.kind, self.predictor.expand(*batch_shape, -1))

    @cached_property
    def log_chances(self) -> Tensor:
        """Each cell's log probability, ``(cell, ...)``."""
        table = self.kind.cell_basis.to(self.predictor)
        # A simulated history may have overflowed.
        terms = self.predictor[..., : table.shape[1]].nan_to_num().movedim(-1, 0)
        logits = table @ terms.reshape(len(terms), self.batch_shape.numel())
        return logits.log_softmax(0).unflatten(1, self.batch_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        found = self._log_chance(value)
        for dose, own, surprise, log_scale in self.surprises(value):
            density = dose.log_slope(own) - log_scale - (surprise**2 + math.log(2 * math.pi)) / 2
            found = found + density.where(dose.given(own), 0)
        return found

    def given_the_rest(self, value: Tensor, free: Tensor) -> Tensor:
        """The probability of the arms of the ``free`` columns, given the others' values."""
        kind = self.kind
        choices = [range(c.size if free[i] else 1) for i, c in enumerate(kind.columns)]
        arms = torch.tensor([*product(*choices)]).to(value)
        others = arms.view(len(arms), *[1] * len(self.batch_shape), -1).where(
            free, kind.split(value)
        )
        return (self.log_prob(value) - self.log_prob(kind.joined(others)).logsumexp(0)).exp()

    def surprises(self, value: Tensor) -> Iterator[tuple[DoseScale, Tensor, Tensor, Tensor]]:
        """For each dose: its scale, its values, their standard normal errors, and a log scale."""
        columns = list(self.kind.split(value).unbind(-1))
        for i, dose in self.kind.doses.items():
            location, log_scale = self._normal(i, columns)
            score = dose.score(columns[i]).where(dose.given(columns[i]), 0)
            yield dose, columns[i], (score - location) / log_scale.exp(), log_scale

    def score(self, value: Tensor) -> Tensor:
        """The slope of :meth:`log_prob` in each main's log odds or, halved, a dose's location."""
        found = list((self.kind.basis(value) - self.basis_mean).unbind(-1)[: self.kind.arms])
        found += [z.clamp(-4, 4) / 2 * dose.given(own) for dose, own, z, _ in self.surprises(value)]
        return torch.stack(found, -1)

    def chances(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """The probability of each value, given the history and overall, as a weighting takes them.

        A density has no upper bound, so a dose counts as the chance that it came from this row's
        law and not from the doses of all rows. Overall that is a half.
        """
        own = self._log_chance(value).exp()
        overall = own.new_tensor(self.kind.shares)[self.kind.cell(value)]
        for dose, doses, surprise, log_scale in self.surprises(value):
            log_ratio = (dose.score(doses) ** 2 - surprise**2) / 2 - log_scale
            own = own * log_ratio.sigmoid().where(dose.given(doses), 1)
            overall = overall / (1 + dose.given(doses))
        return own, overall.expand_as(own)

    def sample(self, sample_shape: torch.Size | tuple[int, ...] = ()) -> Tensor:  # type: ignore[override]
        uniform = torch.rand(*sample_shape, *self.batch_shape, *self.noise_shape)
        return self.icdf(uniform.clamp(min=1e-6).to(self.predictor))

    def icdf(self, uniform: Tensor) -> Tensor:
        """The treatments that these uniform numbers produce."""
        below = self.log_chances.exp().cumsum(0)[:-1].movedim(0, -1)
        arms = self.kind.cells.to(uniform)[(below < uniform[..., :1]).sum(-1)]
        return self._with_doses(arms, torch.special.ndtri(uniform[..., 1:]))

    def quadrature(self) -> tuple[Tensor, Tensor]:
        """Values of a treatment with doses, and their weights, along a new first dimension."""
        kind, ones = self.kind, [1] * len(self.batch_shape)
        rule = _normal_rule(16 * 2 ** len(kind.doses), len(kind.doses))
        cells, nodes, sizes = (x.to(self.predictor) for x in (kind.cells, *rule))
        values, weights = [], []
        for arms, chance in zip(cells, self.log_chances.exp(), strict=True):
            # Where none is given, one node will do.
            given = any(arms[i] or not dose.zero for i, dose in kind.doses.items())
            errors, shares = (nodes, sizes) if given else (nodes[:1], sizes.new_ones(1))
            arms = arms.expand(len(errors), *self.batch_shape, -1)
            values.append(self._with_doses(arms, errors.view(len(errors), *ones, -1)))
            weights.append(shares.view(-1, *ones) * chance)
        return torch.cat(values), torch.cat(weights)

    @cached_property
    def basis_mean(self) -> Tensor:
        """E[φ(w) | h], ``(..., term)``. For speed, a dose takes the rest of its row at its mean."""
        kind, table = self.kind, self.kind.cell_basis.to(self.predictor)
        discrete = torch.tensordot(table.T, self.log_chances.exp(), 1)
        if not kind.doses:
            return discrete.movedim(0, -1)
        means = dict(zip((kind.terms[k] for k in kind.discrete), discrete, strict=True))
        nodes, sizes = (x.flatten().to(discrete) for x in _normal_rule(16, 1))
        scores: dict[Factor, Tensor] = {}
        for i, dose in kind.doses.items():
            location, log_scale, *slopes = self.predictor[..., dose_outputs(kind)[i]].unbind(-1)
            for other, slope in zip(couplings(kind, i), slopes, strict=True):
                location = location + slope * (scores[other] if other in scores else means[other,])
            given, spread = means.get(((i, 1),), 1.0), log_scale.exp()[..., None]
            doses = dose.at((location[..., None] + spread * nodes).nan_to_num().clamp(-5, 5))
            curves, scores[i, -1] = (sizes @ dose.basis(doses)).unbind(-1), location * given
            means |= {((i, -1 - k),): curve * given for k, curve in enumerate(curves)}
        found = [means[t] if t in means else means[t[:1]] * means[t[1:]] for t in kind.terms]
        return torch.stack(found).movedim(0, -1)

    def _log_chance(self, value: Tensor) -> Tensor:
        cell, table = self.kind.cell(value), self.log_chances
        shape = torch.broadcast_tensors(cell, table[0])[0].shape
        table = table.view(len(table), *[1] * (len(shape) + 1 - table.dim()), *table.shape[1:])
        return table.expand(-1, *shape).gather(0, cell.expand(1, *shape))[0]

    def _normal(self, i: int, columns: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The location and log scale of a dose's score, given the rest of its row."""
        kind = self.kind
        location, log_scale, *slopes = self.predictor[..., dose_outputs(kind)[i]].unbind(-1)
        for (j, arm), slope in zip(couplings(kind, i), slopes, strict=True):
            if arm > 0:
                location = location + slope * (kind.columns[j].arm(columns[j]) == arm)
            else:
                dose = kind.doses[j]
                location = location + slope * dose.score(columns[j]) * dose.given(columns[j])
        return location, log_scale

    def _with_doses(self, arms: Tensor, errors: Tensor) -> Tensor:
        """Values from their ``(..., column)`` arms and their doses' standard normal errors."""
        columns = list(arms.unbind(-1))
        for error, (i, dose) in zip(errors.unbind(-1), self.kind.doses.items(), strict=True):
            location, log_scale = self._normal(i, columns)
            score = (location + log_scale.exp() * error).nan_to_num().clamp(-5, 5)
            columns[i] = dose.at(score) * (columns[i] if dose.zero else 1)
        return self.kind.joined(torch.stack(columns, -1))
