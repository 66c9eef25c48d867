"""How covariates respond to the past, which a plan of several treatments needs."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from cdvae_pyro.data.tensors.batch import Batch
from cdvae_pyro.data.tensors.coding import Covariate
from cdvae_pyro.data.tensors.encoding import Encoding
from cdvae_pyro.data.tensors.records import SAMPLE_ROWS, Records

#: A numeric covariate with at most this many values is kept to them.
FEW_VALUES = 12
#: The least ridge penalty, which pulls each covariate toward staying as it is.
RIDGE, RIDGE_ROUNDS = 4.0, 8


@dataclass(frozen=True)
class Domain:
    """The values that a numeric covariate may take, in its own units.

    Attributes
    ----------
    values
        All of them, if they are few; otherwise empty.
    """

    values: tuple[float, ...]
    whole: bool
    nonnegative: bool

    @classmethod
    def learn(cls, known: np.ndarray, changes: Tensor) -> Domain:
        """From a covariate's values and its changes from row to row."""
        values = np.unique(known[:: len(known) // SAMPLE_ROWS + 1])
        # Age or experience takes few values in a short panel, yet goes on rising.
        counts_up = bool((changes >= 0).all() and (changes > 0).float().mean() > 0.5)
        few = len(values) <= FEW_VALUES and not counts_up
        whole = bool((values == np.round(values)).all())
        return cls(tuple(map(float, values)) if few else (), whole, bool(values[0] >= 0))

    def nearest(self, value: Tensor, uniform: Tensor) -> Tensor:
        """A valid value, chosen at random between the two neighbours so that the mean is kept."""
        if self.values:
            grid = value.new_tensor(self.values)
            above = torch.searchsorted(grid, value.contiguous()).clamp(max=len(grid) - 1)
            high, low = grid[above], grid[(above - 1).clamp(min=0)]
            return torch.where(value - low > uniform * (high - low), high, low)
        value = (value + uniform).floor() if self.whole else value
        return value.clamp(min=0) if self.nonnegative else value


@dataclass(frozen=True)
class Dynamics:
    """A ridge regression of each covariate's next change on the row before.

    It is closed-form and fitted on a bounded sample, so it adds next to nothing to a fit.
    Covariates that never change within a unit are left out, and stay fixed. Indicators follow
    linear probabilities.

    Attributes
    ----------
    columns : ``(changing,)``
        The positions of the columns that change.
    weights : ``(term, changing)``
    weight_root, noise_root
        Roots of the two covariances of the weights' matrix-normal sampling distribution, in which
        a term that never varied has no spread. The second is also that of the noise.
    domains
        One for each covariate, and None for a categorical or fixed one.
    """

    columns: Tensor
    weights: Tensor
    weight_root: Tensor
    noise_root: Tensor
    domains: tuple[Domain | None, ...]

    @classmethod
    def learn(cls, records: Records) -> Dynamics:
        """Fit to the pairs of consecutive rows of a training panel."""
        encoding = records.encoding
        spans = encoding.spans()
        columns = torch.tensor(
            [i for c, span in spans if c.varies for i in range(span.start, span.stop)],
            dtype=torch.long,
        )
        terms, changes, regular = [], [], []
        for units in records.chunks(SAMPLE_ROWS, records.sample()):
            batch, (rows, present) = records.batch(units), records.rows(units)
            covariates, pairs = records.covariates[rows], present[:, 1:]
            flags = [span.stop for c, span in spans if c.flagged and c.varies]
            recorded = ~covariates[:, 1:, flags].any(-1)
            terms.append(cls.terms(batch, encoding)[:, :-1][pairs])
            changes.append(covariates.diff(dim=1)[pairs])
            regular.append((recorded & (batch.elapsed[:, 1:] == 1) & batch.observed[:, :-1])[pairs])
        design, change, chosen = torch.cat(terms), torch.cat(changes), torch.cat(regular)
        # Pairs one step apart with nothing blank are what a plan simulates, if there are enough.
        if chosen.sum() > 5 * design.shape[1]:
            design, change = design[chosen], change[chosen]

        domains = tuple(
            Domain.learn(values[~np.isnan(values)], change[:, span.start])
            if covariate.varies and covariate.levels is None
            else None
            for (covariate, span), values in zip(
                spans, records.panel.covariates.values(), strict=True
            )
        )
        weights, weight_root, noise_root = _regression(design.double(), change[:, columns].double())
        return cls(columns, weights.float(), weight_root.float(), noise_root.float(), domains)

    @staticmethod
    def terms(batch: Batch, encoding: Encoding) -> Tensor:
        """A row's history, treatment and outcome, and the treatment times each covariate."""
        contrast = (batch.assigned * (batch.treatment - encoding.treated_share))[..., None]
        signal = encoding.signal(batch.outcome, batch.log_exposure)
        surprise = (signal - batch.anchor) / encoding.outcome.spread
        surprise = torch.where(batch.observed, surprise, 0)[..., None]
        interacting = batch.inputs[..., encoding.features.positions("constant", "covariates")]
        # Where a row stands in its record would only be extrapolated: a plan runs past the end.
        past = [i for i, family in enumerate(encoding.features.families) if family != "position"]
        return torch.cat([batch.inputs[..., past], surprise, contrast * interacting], -1)

    def draw_weights(self, draws: int) -> Tensor:
        """Draws of the weights, ``(draw, term, changing)``."""
        return (
            self.weights
            + self.weight_root @ torch.randn(draws, *self.weights.shape) @ self.noise_root
        )

    def step(
        self,
        covariates: Tensor,
        change: Tensor,
        normal: Tensor,
        uniform: Tensor,
        encoding: Encoding,
    ) -> Tensor:
        """The next ``(path, column)`` covariates.

        ``change`` is the expected change and ``normal`` standard noise, for each changing column;
        ``uniform`` has one number for each covariate.
        """
        expected = covariates.index_add(-1, self.columns, change)
        result = expected.index_add(-1, self.columns, normal @ self.noise_root)
        for (covariate, span), domain, chance in zip(
            encoding.spans(), self.domains, uniform.T, strict=True
        ):
            if covariate.flagged and covariate.varies:
                result[:, span.stop] = 0
            if covariate.varies and domain is None:
                result[:, span] = _category(covariate, expected[:, span], chance)
            elif domain is not None and (domain.values or domain.whole or domain.nonnegative):
                # An indicator's mean is all of its distribution, so it gets no further noise.
                source = expected if len(domain.values) == 2 else result
                value = domain.nearest(covariate.raw(source[:, span])[:, 0], chance)
                result[:, span] = covariate.scaled(value[:, None])
        return result


def _regression(design: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Adaptive ridge: the weights, and the roots of their two covariances.

    A term is shrunk away unless it explains something of some covariate. The first is the
    constant, which is never shrunk.
    """
    gram, cross, squares = design.T @ design, design.T @ targets, targets.T @ targets
    freedom = max(len(design) - design.shape[1], len(design) / 4, 1)
    penalty = torch.full_like(gram[0], RIDGE)
    for _ in range(RIDGE_ROUNDS):
        penalty[0] = 1e-6
        inverse = torch.linalg.inv(gram + penalty.diag())
        weights = inverse @ cross
        noise = (
            squares - weights.T @ cross - cross.T @ weights + weights.T @ gram @ weights
        ) / freedom
        if weights.numel():
            size = (weights**2 / noise.diagonal().clamp(min=1e-8)).amax(1)
            penalty = (2 / size.clamp(min=1e-9)).clamp(min=RIDGE)
    return weights, inverse @ _root(gram), _root(noise)


def _root(matrix: Tensor) -> Tensor:
    sizes, axes = torch.linalg.eigh(matrix)
    return (axes * sizes.clamp(min=0).sqrt()) @ axes.T


def _category(covariate: Covariate, expected: Tensor, uniform: Tensor) -> Tensor:
    others = covariate.raw(expected).clamp(min=0)
    chances = torch.cat([(1 - others.sum(-1, keepdim=True)).clamp(min=0), others], -1).cumsum(-1)
    level = (chances[:, :-1] < uniform[:, None] * chances[:, -1:]).sum(-1)
    return covariate.scaled(one_hot(level, covariate.width + 1)[:, 1:])
