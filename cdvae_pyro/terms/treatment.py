"""What a model needs to know about its treatments.

A treatment's value is an arm's place among its labels, or a dose. With one treatment a row's value
is a number, and with several a vector. A *cell* is a combination of arms, where a dose that is
often zero has the two arms none and any.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import combinations, product
from typing import Self

import numpy as np
import torch
from torch import Tensor

from cdvae_pyro.errors import PanelError
from cdvae_pyro.panel.columns import listed
from cdvae_pyro.panel.panel import Panel
from cdvae_pyro.panel.treatment import arm_key, meaning
from cdvae_pyro.terms.dose import DoseScale
from cdvae_pyro.terms.spikes import refuse_wild_doses

#: A treatment's place, and either an arm from 1 up or, counted −1, −2, …, one of a dose's curves.
Factor = tuple[int, int]


@dataclass(frozen=True)
class Column:
    """One treatment: the ``labels`` of its arms, the reference first, or else a ``dose``."""

    name: str
    labels: tuple[str, ...]
    #: Whether it was named without ``Arms`` or ``Dose``, so that 0 and 1 stand for its labels.
    bare: bool
    dose: DoseScale | None

    @property
    def size(self) -> int:
        """The number of arms."""
        return len(self.labels) if self.dose is None else 1 + self.dose.zero

    def arm(self, values: Tensor) -> Tensor:
        """The arm of each value."""
        return values if self.dose is None else ((values != 0) & self.dose.zero).to(values.dtype)

    def place(self, label: str) -> int | None:
        """The arm that a label names, however it is spelled."""
        key = meaning if self.bare else arm_key
        return {key(own): arm for arm, own in enumerate(self.labels)}.get(key(label))


@dataclass(frozen=True)
class Treatment:
    """All of a panel's treatments. Models reach them only through these methods."""

    columns: tuple[Column, ...]
    #: The basis, as products. The :attr:`mains` come first.
    terms: tuple[tuple[Factor, ...], ...]
    #: In training, the mean of the basis and each cell's share.
    centre: tuple[float, ...]
    shares: tuple[float, ...]

    @classmethod
    def learn(cls, panel: Panel) -> Self:
        """Read the treatments off a training panel, and any dose's scale off some of its rows."""
        columns = []
        for i, (name, labels) in enumerate(panel.labels.items()):
            values = panel.by_column[:, i]
            dose = None
            if not labels:
                refuse_wild_doses(panel, name, values)
                rows = np.isin(panel.unit_of_row, panel.sample(100_000))
                rows |= not np.nanstd(values[rows]) > 0
                numbers = [x[rows] for x in panel.covariates.values() if isinstance(x, np.ndarray)]
                numbers = [np.zeros(rows.sum()), *numbers[: min(int(rows.sum()) // 50, 30)]]
                covariates = np.ma.masked_invalid(np.column_stack(numbers)).anom(axis=0).filled(0)
                dose = DoseScale.learn(values[rows], panel.unit_of_row[rows], covariates)
            columns.append(Column(name, labels, isinstance(panel.columns.kinds[i], str), dose))
        draft = cls(tuple(columns), _terms(columns), (), ())
        parts = torch.tensor(panel.treatment[panel.assigned]).split(1_000_000)
        totals = torch.stack([draft.basis(part).sum(0, dtype=torch.float64) for part in parts])
        counts = torch.cat([draft.cell(part) for part in parts]).bincount(None, len(draft.cells))
        centre, shares = totals.sum(0) / counts.sum(), counts.double().clamp(min=0.5) / counts.sum()
        return replace(draft, centre=tuple(centre.tolist()), shares=tuple(shares.tolist()))

    def values(self, panel: Panel) -> Tensor:
        """Any panel's treatments, with its labels read as these. A blank is NaN."""
        if list(panel.labels) != self.names:
            raise PanelError(
                f"The fit's treatment is {listed(self.names)}, but this panel's is "
                f"{listed(list(panel.labels))}."
            )
        found = panel.by_column.copy()
        for column, labels, values in zip(
            self.columns, panel.labels.values(), found.T, strict=True
        ):
            if bool(labels) != bool(column.labels):
                kind = "has arms" if column.labels else "is a Dose"
                raise PanelError(f"In the fit {column.name!r} {kind}. Build the panel likewise.")
            rows = [values == arm for arm in range(len(labels))]
            for arm, label in enumerate(labels):
                if rows[arm].any():
                    values[rows[arm]] = _known_arm(column, label, arm)
        return self.joined(torch.from_numpy(found))

    @property
    def names(self) -> list[str]:
        """The columns' names."""
        return [column.name for column in self.columns]

    @property
    def event_shape(self) -> tuple[int, ...]:
        """The shape of one row's value."""
        return (len(self.columns),) * (len(self.columns) > 1)

    @cached_property
    def doses(self) -> dict[int, DoseScale]:
        """The doses, by their place."""
        return {i: c.dose for i, c in enumerate(self.columns) if c.dose is not None}

    @cached_property
    def mains(self) -> list[Factor]:
        """The terms that are one arm against its reference, and then each dose's line."""
        return [first for first, *others in self.terms if not others and first[1] >= -1]

    @cached_property
    def arms(self) -> int:
        """How many of the :attr:`mains` are arms."""
        return sum(arm > 0 for _, arm in self.mains)

    @cached_property
    def groups(self) -> list[tuple[int, ...]]:
        """The places of the mains that share an effect: each treatment's arms, or a dose's line."""
        found: dict[tuple[int, bool], tuple[int, ...]] = {}
        for k, (i, arm) in enumerate(self.mains):
            found[i, arm > 0] = (*found.get((i, arm > 0), ()), k)
        return list(found.values())

    @cached_property
    def discrete(self) -> list[int]:
        """The places of the terms that depend on the cell alone."""
        return [k for k, term in enumerate(self.terms) if all(arm > 0 for _, arm in term)]

    @cached_property
    def cells(self) -> Tensor:
        """Each cell's arms, ``(cell, column)``."""
        return torch.tensor([*product(*(range(c.size) for c in self.columns))], dtype=torch.float32)

    @cached_property
    def cell_basis(self) -> Tensor:
        """Each cell's :attr:`discrete` terms."""
        return self.basis(self.joined(self.cells))[:, self.discrete]

    @cached_property
    def typical(self) -> Tensor:
        """A harmless value, to stand where one is blank."""
        found = [0.0 if c.dose is None else c.dose.centre for c in self.columns]
        return self.joined(torch.tensor(found, dtype=torch.float32))

    def split(self, values: Tensor) -> Tensor:
        """Values as ``(..., column)``, however many columns there are."""
        return values if self.event_shape else values[..., None]

    def joined(self, columns: Tensor) -> Tensor:
        """The inverse of :meth:`split`."""
        return columns if self.event_shape else columns[..., 0]

    def cell(self, values: Tensor) -> Tensor:
        """The index of each value's cell."""
        first, *others = zip(self.columns, self.split(values).unbind(-1), strict=True)
        index = first[0].arm(first[1])
        for column, own in others:
            index = index * column.size + column.arm(own)
        return index.long()

    def basis(self, values: Tensor) -> Tensor:
        """φ(w), ``(..., term)``, in which the outcome's predictor is linear."""
        own = self.split(values).unbind(-1)
        curves = {i: dose.basis(own[i]) for i, dose in self.doses.items()}

        def factor(i: int, arm: int) -> Tensor:
            if arm < 0:
                return curves[i][..., -arm - 1]
            return (self.columns[i].arm(own[i]) == arm).to(values.dtype)

        terms = [reduce(torch.mul, (factor(*each) for each in term)) for term in self.terms]
        return torch.stack(terms).movedim(0, -1)

    @cached_property
    def coded(self) -> list[Factor]:
        """What later rows remember: the :attr:`mains`, and whether any other dose is known."""
        return self.mains + [(i, 1) for i, dose in self.doses.items() if not dose.zero]

    def code(self, values: Tensor) -> Tensor:
        """:attr:`coded` as 1 and −1 or in standard deviations, and 0 for a blank."""
        own, codes = self.split(values).unbind(-1), []
        for i, arm in self.coded:
            if arm > 0:
                code = 2 * (self.columns[i].arm(own[i]) == arm).to(values.dtype) - 1
            else:
                dose = self.doses[i]
                code = (own[i] - dose.centre) / dose.scale * dose.given(own[i])
            codes.append(code.masked_fill(own[i].isnan(), 0))
        return torch.stack(codes, -1)

    def coded_cell(self, code: Tensor) -> Tensor:
        """The cell of each code. If any treatment is blank, that is the number of cells."""
        arms = [(k, i, arm) for k, (i, arm) in enumerate(self.coded) if arm > 0]
        later = [math.prod(c.size for c in self.columns[i + 1 :]) for _, i, _ in arms]
        index = sum(
            (code[..., k] > 0) * (arm * n) for (k, _, arm), n in zip(arms, later, strict=True)
        )
        blank = (code[..., [k for k, *_ in arms]] == 0).any(-1)
        return torch.where(blank, len(self.cells), index)

    def coded_dose(self, code: Tensor, i: int) -> tuple[Tensor, Tensor]:
        """One dose from its code, and whether it is known to have been given."""
        dose, flag = self.doses[i], code[..., self.coded.index((i, 1))]
        found = dose.centre + dose.scale * code[..., self.coded.index((i, -1))]
        return found, flag > 0 if dose.zero else flag != 0

    def name(self, *term: Factor) -> str:
        """What to call a term."""

        def one(i: int, arm: int) -> str:
            column = self.columns[i]
            if column.bare or arm == -1:
                return column.name
            if arm < 0:
                return f"{column.name} curve {-arm}"
            arms = column.labels or ("none", "any" if column.size > 1 else "blank")
            return f"{column.name}[{arms[arm]}]"

        return ":".join(one(*factor) for factor in term)


def check_varies(panel: Panel) -> None:
    """Refuse a training panel in which some treatment shows no effect."""
    for name, values in zip(panel.labels, panel.by_column[panel.complete].T, strict=True):
        if not values.size or np.ptp(values) == 0:
            raise PanelError(
                f"Treatment {name!r} never varies among the rows that have an outcome "
                f"{panel.columns.outcome!r}, so no effect can be learned."
            )


def _terms(columns: list[Column]) -> tuple[tuple[Factor, ...], ...]:
    """Every cell, every curve, and how each dose's first curves change with other treatments."""
    arms = [[(i, arm) for arm in range(1, c.size)] for i, c in enumerate(columns)]
    curves = [
        [(i, -1 - k) for k in range(c.dose.curves.shape[1])]
        for i, c in enumerate(columns)
        if c.dose
    ]
    every, lines = [arm for own in arms for arm in own], [own[0] for own in curves]
    terms: list[tuple[Factor, ...]] = [(main,) for main in every + lines]
    for count in range(2, len(columns) + 1):
        terms += [term for some in combinations(arms, count) for term in product(*some)]
    terms += [(curve,) for own in curves for curve in own[1:]]
    terms += [(a, c) for own in curves for c in own[:2] for a in every if a[0] != c[0]]
    return (*terms, *combinations(lines, 2))


def _known_arm(column: Column, label: str, arm: int) -> int:
    place, labels = column.place(label), column.labels
    if column.bare and place != arm:
        raise PanelError(
            f"In {column.name!r} the fit knows {labels[0]!r} as untreated and {labels[1]!r} as "
            f"treated, but this panel takes {label!r} for {('untreated', 'treated')[arm > 0]}. "
            "Use the same labels, and the same treated=."
        )
    if place is None:
        raise PanelError(
            f"Column {column.name!r} holds {label!r}, an arm that the fit never saw. Its arms are "
            f"{listed(labels, 12)}: recode it as one of them, leave it blank, or fit again."
        )
    return place
