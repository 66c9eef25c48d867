"""Histories as the standardised inputs of a network."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from cdvae_pyro.data.tensors.coding import SMALLEST_INDICATOR_SCALE, Covariate
from cdvae_pyro.data.tensors.history import MEMORY, History
from cdvae_pyro.data.tensors.skew import is_continuous, normal_scores, skewed_columns

#: Rows back over which the components are averaged: finely when recent, coarsely when old.
SPANS = ((1, 1), (2, 2), (3, 3), (4, 9), (10, MEMORY))
#: Up to this many changing columns are their own components.
FEW_COLUMNS = 3
#: Beyond this many changing columns, only the components are remembered.
MANY_COLUMNS = 32

_SPAN_MEANS = torch.tensor(
    [[(a <= lag <= b) / (b - a + 1) for a, b in SPANS] for lag in range(1, MEMORY + 1)],
    dtype=torch.float32,
)


class Block(NamedTuple):
    """Related inputs, which are shrunk together."""

    family: str
    names: list[str]
    values: Tensor


@dataclass(frozen=True)
class Features:
    """The recipe that turns a :class:`History` into inputs.

    Inputs that were constant in training are left out. The first input is the constant 1. The
    last ones, the family ``"record"``, sum up every past outcome; only the propensity reads them,
    because a decoder that did would have no need of u.

    Attributes
    ----------
    projection : ``(column, component)``
        Maps covariates to their leading components.
    remembered : ``(column,)``
        Which covariate columns also enter with a lag of their own.
    skewed, quantiles
        The covariate columns that also enter as normal scores, and the knots of those.
    kept, centre, scale : ``(input,)``
        Which candidates are inputs, and ``input = (candidate - centre) / scale``.
    continuous
        The positions of the current inputs that take many values.
    """

    labels: tuple[str, ...]
    outcome_lags: int
    projection: Tensor
    remembered: Tensor
    skewed: Tensor
    quantiles: Tensor
    names: tuple[str, ...]
    families: tuple[str, ...]
    kept: Tensor
    centre: Tensor
    scale: Tensor
    continuous: tuple[int, ...] = ()

    @classmethod
    def draft(
        cls, covariates: tuple[Covariate, ...], columns: Tensor, outcome_lags: int
    ) -> Features:
        """Choose the components from a sample of ``(row, column)`` covariates."""
        labels = tuple(label for covariate in covariates for label in covariate.labels)
        changing = torch.tensor(
            [c.varies and i < c.width for c in covariates for i in range(len(c.labels))],
            dtype=torch.bool,
        )
        projection = torch.eye(len(labels))[:, changing]
        if changing.sum() > FEW_COLUMNS:
            leading = torch.linalg.eigh(columns[:, changing].T.double().cov()).eigenvectors[:, -2:]
            # An eigenvector's sign is arbitrary, and would otherwise follow rounding errors.
            leading = leading * leading.gather(0, leading.abs().argmax(0, keepdim=True)).sign()
            projection = projection @ leading.flip(-1).float()
        remembered = changing & (FEW_COLUMNS < int(changing.sum()) <= MANY_COLUMNS)
        unset = torch.empty(0)
        known = (labels, outcome_lags, projection, remembered, *skewed_columns(columns))
        return cls(*known, (), (), unset, unset, unset)

    def standardised_on(self, history: History) -> Features:
        """Complete the recipe from the histories of a flat sample of rows."""
        blocks = list(self._blocks(history))
        names = [name for block in blocks for name in block.names]
        families = [block.family for block in blocks for _ in block.names]
        values = torch.cat([block.values for block in blocks], -1).double()
        centre, scale = values.mean(0), values.std(0)
        for i, family in enumerate(families):
            if family in ("constant", "covariates"):
                centre[i], scale[i] = 0, 1
            elif family in ("treatments", "position"):
                scale[i] = scale[i].clamp(min=SMALLEST_INDICATOR_SCALE)
        if self.outcome_lags:  # nearly always 0, so its own spread would make it enormous
            lag, only = names.index("outcome lag 1"), names.index("only earlier outcome")
            scale[only] = scale[lag].clamp(min=1e-3)
        varies = values.amax(0) - values.amin(0) > 1e-6
        varies[0] = True
        if history.seen.max() < 2:  # second rows need no terms of their own if none come later
            for name in ("one earlier outcome", "only earlier outcome"):
                varies[names.index(name)] = False
        kept = varies.nonzero()[:, 0]
        # The covariates follow the constant, and a skewed one's curve is in its normal score.
        curved = {i for i, family in enumerate(families) if family in ("covariates", "scores")}
        curved -= set((self.skewed + 1).tolist())
        curved |= {i for i, name in enumerate(names) if name == "outcome lag 1"}
        return replace(
            self,
            names=tuple(names[i] for i in kept),
            families=tuple(families[i] for i in kept),
            kept=kept,
            centre=centre[kept].float(),
            scale=scale[kept].float(),
            continuous=tuple(
                position
                for position, i in enumerate(kept.tolist())
                if i in curved and is_continuous(values[:, i])
            ),
        )

    def __call__(self, history: History) -> Tensor:
        """The inputs, ``(..., input)``."""
        values = torch.cat([block.values for block in self._blocks(history)], -1)
        kept = values.flatten(0, -2).index_select(1, self.kept).unflatten(0, values.shape[:-1])
        return kept.sub_(self.centre).div_(self.scale)

    def positions(self, *families: str) -> list[int]:
        """Where the inputs of these families stand."""
        return [i for i, family in enumerate(self.families) if family in families]

    def _blocks(self, h: History) -> Iterator[Block]:
        yield Block("constant", ["intercept"], torch.ones_like(h.trend)[..., None])
        yield Block("covariates", list(self.labels), h.covariates)
        if len(self.skewed):
            names = [f"{self.labels[i]} normal score" for i in self.skewed.tolist()]
            yield Block(
                "scores", names, normal_scores(h.covariates[..., self.skewed], self.quantiles)
            )
        yield from self._covariate_past(h)
        lags = range(1, MEMORY + 1)
        yield Block("treatments", [f"treatment lag {lag}" for lag in lags], h.treatments)
        if self.outcome_lags:
            # Changes, because the levels of a persistent outcome are nearly collinear.
            names = ["outcome lag 1", *(f"outcome change {j}" for j in range(1, self.outcome_lags))]
            yield Block("outcomes", names, torch.cat([h.outcomes[..., :1], -h.outcomes.diff()], -1))
        position = {
            "no earlier outcome": h.seen == 0,
            "one earlier outcome": h.seen == 1,
            "only earlier outcome": (h.seen == 1) * h.outcomes[..., 0] * bool(self.outcome_lags),
            "previous treatment blank": (h.treatments[..., 0] == 0) & (h.position > 0),
            "rows so far": h.position.clamp(max=MEMORY).log1p(),
            "time since previous row": h.elapsed.log(),
            "time since previous outcome": (h.outcome_age / h.elapsed).log(),
        }
        yield Block("position", list(position), torch.stack(list(position.values()), -1))
        yield Block("calendar", ["calendar time"], h.trend.clamp(-1, 1)[..., None])

        counts, sums = h.arm_totals[..., :2], h.arm_totals[..., 2:]
        total = counts.sum(-1, keepdim=True).clamp(min=1)
        means = sums / counts.clamp(min=1)
        gain = means.diff() * (counts > 0).all(-1, keepdim=True)
        yield Block(
            "record",
            ["share treated so far", "mean outcome so far", "treated minus untreated so far"],
            torch.cat([counts.diff() / total, sums.sum(-1, keepdim=True) / total, gain], -1),
        )

    def _covariate_past(self, h: History) -> Iterator[Block]:
        components = [f"component {k + 1}" for k in range(self.projection.shape[1])]
        if int(self.projection.any(1).sum()) > FEW_COLUMNS:
            yield Block("components", components, h.covariates @ self.projection)
        remembered = self.remembered.nonzero()[:, 0]
        yield Block(
            "covariate lags",
            [f"{self.labels[i]} lag 1" for i in remembered.tolist()],
            h.previous_covariates[..., remembered],
        )
        yield Block(
            "component lags",
            [f"{name} lags {a} to {b}" for name in components for a, b in SPANS],
            (h.components.contiguous() @ _SPAN_MEANS).flatten(-2),
        )
