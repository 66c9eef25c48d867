"""Weights that carry the units who entered along a plan, one step at a time.

At each choice of treatment, each blank outcome and each loss of units, the weights are first
divided by the chance of what happened. Then they take the smallest correction under which the
columns have the means that the plan would give them. The weighted mean outcome equals the
sequentially doubly robust estimate with linear regressions on those columns: each step needs only
its chances or its regression to be right (Luedtke and others 2017; Bruns-Smith and others 2023).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cdvae_pyro.queries.strategies.dropout import Dropout
from cdvae_pyro.queries.strategies.features import Features, Side
from cdvae_pyro.queries.strategies.steps import Steps
from cdvae_pyro.terms import Records

#: The jackknife leaves out each of at most this many groups of clusters, and fewer of a huge panel.
MOST_GROUPS, FEWEST_GROUPS, MOST_WEIGHTS = 100, 20, 10_000_000


class Course(NamedTuple):
    """One plan's results at each step. Those with replicates have the whole panel's first."""

    #: The mean outcome among the units that no event has ended, and the share that one has.
    mean: np.ndarray  # (step, replicate)
    risk: np.ndarray
    #: How many units that kept to the plan the weights are worth, and how many clusters of any.
    followers: np.ndarray
    clusters: np.ndarray
    supported: np.ndarray
    #: The weighted mean of what treatments have added to the traits, and of what staying has.
    treated: np.ndarray  # (step, side, trait, 1 + direction)
    stayed: np.ndarray  # (step, trait, 1 + direction)


@dataclass(frozen=True)
class Cohort:
    """Some units that entered, by their positions in the panel."""

    records: Records
    steps: Steps
    features: Features
    dropout: Dropout
    #: Whether an event ends the record in each step.
    ended: np.ndarray  # (unit, step)
    units: np.ndarray

    @cached_property
    def cluster(self) -> np.ndarray:
        """Each unit's cluster, numbered in the order of their hashes."""
        return np.unique(self.records.panel.cluster_keys[self.units], return_inverse=True)[1]

    @cached_property
    def groups(self) -> int:
        """How many replicates the jackknife has."""
        most = np.clip(MOST_WEIGHTS // len(self.units), FEWEST_GROUPS, MOST_GROUPS)
        return int(min(self.cluster.max() + 1, most))

    @cached_property
    def _kept(self) -> np.ndarray:
        """Whether each replicate has each unit."""
        return np.arange(-1, self.groups)[:, None] != self.cluster % self.groups

    def course(self, side: Side) -> Course:
        """Follow one plan."""
        with np.errstate(invalid="ignore", divide="ignore"):  # The weights may run out.
            return Course(*map(np.array, zip(*self._walk(side), strict=True)))

    def _walk(self, side: Side) -> Iterator[tuple]:
        features, steps, units = self.features, self.steps, self.units
        outcomes, event = self.records.outcome.numpy(), self.records.encoding.columns.event
        fixed = self.records.encoding.fixed and self.records.panel.fixed
        weights, plain = 1.0 * self._kept, np.ones(len(units))
        total, gone, spent = weights.sum(1), np.zeros(len(weights)), np.zeros(len(units))
        entry = features.news[steps.rows[units, 0], 0].mean(0)
        stayed = 0 * features.covariance[0] @ self.dropout.loadings
        among, supported = steps.rows[units, 0] >= 0, 1.0
        for step, rows in enumerate(steps.rows[units].T):
            if step:
                lost, hazard = among & (rows < 0), self.dropout.hazard[units, step - 1]
                before, among = steps.rows[units, step - 1], among & (rows >= 0)
                if lost.any():
                    pull = np.tensordot(weights[0] * hazard, features.covariance[before], 1)
                    stayed = stayed - pull @ self.dropout.loadings / weights[0].sum()
                    ratio = among / (1 - hazard).clip(min=1e-6)
                    columns = np.c_[features.at(before, after=True), features.traits[before]]
                    weights, plain = self._moved(weights, ratio, among, columns), plain * ratio

            columns, ratio = features.at(rows), side.ratio[rows] * among
            if fixed and step:  # The arm was chosen once.
                ratio = np.sign(ratio)
                weights = weights if (ratio == among).all() else np.nan * weights
            else:
                share = abs(weights[0]) @ side.supported[rows] / abs(weights[0]).sum()
                supported = min(supported, share)
                among = among & ((ratio > 0) | (not fixed))
                weights = self._moved(weights, ratio, among, columns, features.at(rows, side))
            plain = plain * ratio

            ends, measured = self.ended[units, step] & among, steps.measured[units, step] & among
            # A unit whose record ends before it is measured has no outcome to stand in for.
            seen = weights * (measured | ~ends)
            if (among & ~measured & ~ends).any():
                seen = self._moved(seen, 1.0 * measured, measured, columns)
            gone = gone + weights @ ends
            kept, carried = plain * measured, seen[0]
            followers = _worth(kept)
            if event:  # The fewer units remain, the less it matters how few of them follow.
                followers = min(followers * (total[0] / carried.sum()) ** 2, _worth(kept + spent))
                carried = carried + spent
            yield (
                seen @ np.where(measured, outcomes[rows], 0) / seen.sum(1),
                gone / total,
                min(np.nan_to_num(followers), _worth(carried)),
                _worth(np.bincount(self.cluster, carried)),
                supported,
                np.tensordot(weights[0], features.news[rows, 1], 1) / weights[0].sum() - entry,
                stayed,
            )
            spent, among = spent + plain * ends, among & ~ends
            weights, plain = weights * among, plain * among

    def _moved(
        self,
        weights: np.ndarray,
        ratio: np.ndarray,
        among: np.ndarray,
        columns: np.ndarray,
        planned: np.ndarray | None = None,
    ) -> np.ndarray:
        """Weights ``among`` some units, whose columns add up as the ``planned`` ones did before.

        They are NaN if no such units have the treatment that it takes.
        """
        target, exact = weights @ (columns if planned is None else planned), self.features.exact
        start, x = (weights * ratio)[:, among], columns[among]
        # No unit carries more than a vanishing share (Ionides 2008); the correction does the rest.
        start = start.clip(-(most := len(self.units) ** 0.5 / 4), most)
        group = self.cluster[among] % self.groups
        grams = np.stack([x[group == g].T @ x[group == g] for g in range(-1, self.groups)])
        # The other columns are shrunk as if by as many imagined decisions as there are of them.
        imagined = (x.shape[1] - exact) * self.records.shared_treatment
        ridge = np.where(np.arange(x.shape[1]) < exact, 1e-6, imagined)
        gap = target - start @ x
        slopes = np.linalg.solve(grams.sum(0) - grams + np.diag(ridge), gap[..., None])[..., 0]
        found = np.zeros_like(weights)
        found[:, among] = (start + slopes @ x.T) * self._kept[:, among]
        unmet = abs(1e-6 * slopes[0, :exact]).max() > 0.01 * abs(weights[0]).sum()
        return np.nan * found if unmet else found


def _worth(weights: np.ndarray) -> float:
    return float(np.nan_to_num(weights.sum() ** 2 / (weights @ weights)))
