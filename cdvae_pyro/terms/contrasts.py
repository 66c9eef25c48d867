"""The treatments that a user asks about: values, shifts, and contrasts between two of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cdvae_pyro.errors import SettingError
from cdvae_pyro.panel.cells import parse_numbers, spell
from cdvae_pyro.panel.columns import listed, quoted
from cdvae_pyro.panel.limits import MAX_DOSE
from cdvae_pyro.terms.treatment import Column, Treatment

OBSERVED = "observed"


@dataclass(frozen=True, kw_only=True, repr=False)
class Shift:
    """The dose that a row has, or would have had, ``times`` a factor and then raised ``by`` some.

    Examples
    --------
    >>> fit.average_effect(panel, treatment=cp.Shift(by=5), versus="observed")
    """

    by: float = 0.0
    times: float = 1.0

    def __post_init__(self) -> None:
        if not all(isinstance(x, Real) and abs(x) <= MAX_DOSE for x in (self.by, self.times)):
            raise SettingError("A Shift takes numbers, as in Shift(by=5) or Shift(times=1.1).")

    def __repr__(self) -> str:
        parts = [f"by={self.by:g}"] * (self.by != 0) + [f"times={self.times:g}"] * (self.times != 1)
        return f"Shift({', '.join(parts)})"


class Setting(NamedTuple):
    """Sets each treatment to ``keep * its natural value + add``. Both are ``(..., column)``."""

    keep: Tensor
    add: Tensor

    @property
    def fixed(self) -> bool:
        """Whether the natural values play no part."""
        return not self.keep.any()

    @property
    def changed(self) -> Tensor:
        """Where a treatment is not left as it is."""
        return (self.keep != 1) | (self.add != 0)

    def of(self, kind: Treatment, natural: Tensor) -> Tensor:
        """The treatments that result, which are blank only where a blank is kept."""
        if self.fixed:
            return kind.joined(self.add)
        kept = torch.where(self.keep == 0, 0, self.keep * kind.split(natural))
        return kind.joined(kept + self.add)


class Contrast(NamedTuple):
    """One setting against another, as the user wrote them and as they were read."""

    treatment: Any
    versus: Any
    sides: tuple[Setting, Setting]
    #: In words, such as "diet = B" and "diet = A".
    names: tuple[str, str]

    @property
    def asked(self) -> dict[str, Any]:
        """The keywords that ask for it."""
        return {"treatment": self.treatment, "versus": self.versus}

    def __str__(self) -> str:
        return " against ".join(self.names)


def read_setting(kind: Treatment, name: str, value: Any) -> Setting:
    """One value for all rows: a number or label, a mapping by column, "observed", or a shift."""
    setting = read_settings(kind, name, value)
    if setting.add.dim() > 1:
        raise SettingError(f"{name} takes one value for all rows; for sequences use plan_effect.")
    return setting


def read_settings(
    kind: Treatment, name: str, values: Any, coins: np.ndarray | None = None
) -> Setting:
    """Values in any shape. Given ``(column, row)`` uniform ``coins``, they may be chances."""
    if by_column(kind, values):
        found = [
            _read_column(
                column,
                f"{name}[{column.name!r}]",
                values.get(column.name, Shift()),
                None if coins is None else coins[i],
            )
            for i, column in enumerate(kind.columns)
        ]
        try:
            return Setting(*torch.stack(torch.broadcast_tensors(*found), -1).unbind(-2))
        except RuntimeError as error:
            raise SettingError(f"{name} must be equally long for every treatment.") from error
    if isinstance(values, Mapping | pd.DataFrame):
        if coins is not None and not kind.event_shape:
            return read_settings(kind, name, {kind.names[0]: values}, coins)
        raise SettingError(
            f"{name} names {listed(list(values)) or 'nothing'}, but the treatments are "
            f"{listed(kind.names)}."
        )
    cells = as_array(values)
    if cells.dtype == object and any(isinstance(cell, Mapping) for cell in cells.flat):
        distinct = {id(cell): cell for cell in cells.flat}
        read = {key: torch.stack(read_setting(kind, name, v)) for key, v in distinct.items()}
        return Setting(*torch.stack([read[id(x)] for x in cells.flat], 1).view(2, *cells.shape, -1))
    if not kind.event_shape:
        both = _read_column(kind.columns[0], name, cells, None if coins is None else coins[0])
        return Setting(*both[..., None].unbind(-2))
    if not all(isinstance(cell, str) and cell == OBSERVED for cell in np.ravel(cells)):
        raise SettingError(
            f"{name} must say which treatment it sets, as in {_example(kind)}. Any that it leaves "
            "out stays as observed."
        )
    return read_settings(kind, name, dict.fromkeys(kind.names, cells))


def by_column(kind: Treatment, values: Any) -> bool:
    """Whether these are a mapping, or a frame, from treatments' names to their values."""
    named = isinstance(values, Mapping | pd.DataFrame) and len(list(values)) > 0
    return named and all(isinstance(key, str) and key in kind.names for key in values)


def as_array(values: Any) -> np.ndarray:
    """An array in which numbers that stand among labels stay numbers."""
    array = np.asarray(values)
    return np.asarray(values, object) if array.dtype.kind in "US" else array


def read_contrast(kind: Treatment, treatment: Any, versus: Any) -> Contrast:
    """A contrast. A side that is None is filled in, where only one thing can be meant."""
    if treatment is None:
        first = kind.columns[0]
        if kind.event_shape or len(first.labels) != 2:
            example = standard_contrasts(kind)[0]
            raise SettingError(
                f"With {_summary(kind)} there is more than one effect. Say which you want, as in "
                f"treatment={example.treatment!r}, versus={example.versus!r}."
            )
        treatment = 1 if first.bare else first.labels[1]
    one = read_setting(kind, "treatment", treatment)
    named = versus is not None
    versus = versus if named else _reference(kind, one)
    other = read_setting(kind, "versus", versus)
    same = all(map(torch.equal, one, other, strict=True))
    coded = any(column.bare for column in kind.columns) and isinstance(treatment, Real)
    if same and (not named or (coded and isinstance(versus, Real) and treatment != versus)):
        raise SettingError(
            f"Both sides of the contrast mean {describe(kind, one)}. Name two different ones in "
            "treatment= and versus=; for a bare column 0 always means untreated, and 1 treated."
        )
    return Contrast(treatment, versus, (one, other), (describe(kind, one), describe(kind, other)))


def read_contrasts(kind: Treatment, treatment: Any, versus: Any) -> list[Contrast]:
    """The contrast named. If none is, the standard ones or else each other arm ``versus`` one."""
    if treatment is None and versus is None:
        return standard_contrasts(kind)
    if treatment is not None or kind.event_shape or kind.doses:
        return [read_contrast(kind, treatment, versus)]
    arms = (0, 1) if kind.columns[0].bare else kind.columns[0].labels
    found = [read_contrast(kind, arm, versus) for arm in arms]
    return [contrast for contrast in found if contrast.names[0] != contrast.names[1]]


def standard_contrasts(kind: Treatment) -> list[Contrast]:
    """For each of the treatment's mains: an arm against its reference, or a modest shift."""
    found = []
    for i, arm in kind.mains:
        column = kind.columns[i]
        value: Any
        if (dose := column.dose) is None:
            value = arm if column.bare else column.labels[arm]
        else:
            # A dose that hardly ever changes is moved by a part of what separates the units.
            reach = max(dose.spread, 0.2)
            low, middle, high = dose.at(torch.tensor([-0.5, 0, 0.5]) * reach).tolist()
            step = dose.at(dose.scores).diff().min().item() if dose.few else (high - low) / 2
            value = (
                _rounded(middle, 6 if dose.few else 2) if arm > 0 else Shift(by=_rounded(step, 1))
            )
            if arm < 0 and dose.zero:  # Those who get none go on getting none.
                value = Shift(times=1 + _rounded(step / max(abs(middle), step), 1))
        found.append(read_contrast(kind, {column.name: value} if kind.event_shape else value, None))
    return found


def describe(kind: Treatment, setting: Setting) -> str:
    """A setting in words."""
    words = []
    for column, keep, add in zip(kind.columns, *(x.tolist() for x in setting), strict=True):
        if keep == 0:
            words.append(
                f"{column.name} = {f'{add:.6g}' if column.dose else column.labels[int(add)]}"
            )
        elif (keep, add) != (1, 0):
            moved = f" × {keep:.6g}" * (keep != 1) + f" {'+−'[add < 0]} {abs(add):.6g}" * (add != 0)
            words.append(column.name + moved)
    return ", ".join(words) or f"the {OBSERVED} {' and '.join(kind.names)}"


def _read_column(column: Column, name: str, values: Any, coins: np.ndarray | None) -> Tensor:
    """One treatment's ``keep`` and ``add``, along a last dimension."""
    if coins is not None and isinstance(values, Mapping | pd.DataFrame) and column.labels:
        return _fixed(_tossed(column, name, values, coins))
    cells = as_array(values)
    if cells.dtype.kind in "biuf" and np.isfinite(cells).all():
        if column.dose is not None and cells.dtype.kind != "b" and (abs(cells) <= MAX_DOSE).all():
            return _fixed(cells)
        if coins is not None and column.bare and ((cells >= 0) & (cells <= 1)).all():
            return _fixed(coins < cells if cells.shape in ((), coins.shape) else cells)
    try:
        codes, distinct = pd.factorize(cells.ravel(), use_na_sentinel=False)
    except TypeError:
        codes, distinct = np.arange(cells.size), cells.ravel()
    read = [_read_value(column, name, value) for value in distinct.tolist()]
    return torch.tensor(read, dtype=torch.float32).view(-1, 2)[codes].view(*cells.shape, 2)


def _read_value(column: Column, name: str, value: Any) -> tuple[float, float]:
    if isinstance(value, Shift) and (column.dose is not None or value == Shift()):
        return value.times, value.by
    if column.bare and isinstance(value, Real | np.bool_) and value in (0, 1):
        return 0, float(value)
    if column.labels and (arm := column.place(spell(value))) is not None:
        return 0, arm
    if isinstance(value, str) and value == OBSERVED:
        return 1, 0
    held = f"{name} holds {quoted(value)}, but"
    if column.dose is not None:
        number = parse_numbers(pd.Series([spell(value)], dtype="string[pyarrow]"))[0][0]
        if abs(number) <= MAX_DOSE and spell(value)[-1].isdigit():
            return 0, number
        raise SettingError(
            f"{held} {column.name!r} is a dose. Give a number up to {MAX_DOSE:g}, "
            f"cp.Shift(by=...) or {OBSERVED!r}."
        )
    if column.bare:
        labels = "" if column.labels == ("0", "1") else f", or the labels {listed(column.labels)}"
        chance = " Only a rule gives probabilities." * (isinstance(value, float) and 0 < value < 1)
        raise SettingError(f"{held} may hold only 0 (untreated) and 1 (treated){labels}.{chance}")
    raise SettingError(f"{held} the arms of {column.name!r} are {listed(column.labels, 12)}.")


def _tossed(column: Column, name: str, chances: Any, coins: np.ndarray) -> np.ndarray:
    """Arms drawn from a mapping of labels to probabilities."""
    table = np.zeros((len(coins), column.size))
    try:
        for label, chance in chances.items():
            table[:, int(_read_value(column, name, label)[1])] += np.asarray(chance, float)
    except SettingError:
        raise
    except TypeError, ValueError:
        table[:] = np.nan
    if not ((table >= 0).all() and np.allclose(table.sum(1), 1, atol=1e-3)):
        raise SettingError(
            f"{name} must hold probabilities from 0 to 1 that add up to 1 in each row."
        )
    return (table.cumsum(1)[:, :-1] < coins[:, None]).sum(1)


def _fixed(values: np.ndarray) -> Tensor:
    add = torch.tensor(np.asarray(values, np.float32))
    return torch.stack([torch.zeros_like(add), add], -1)


def _reference(kind: Treatment, setting: Setting) -> Any:
    """What a setting is compared with by default: reference arms, no dose, or no shift."""
    found: dict[str, Any] = {}
    for column, keep in zip(kind.columns, setting.keep.tolist(), strict=True):
        if keep == 0 and column.dose is not None and not column.dose.zero:
            raise SettingError(
                f"A dose of {column.name!r} is hardly ever 0, so there is no obvious one to "
                f"compare with. Name it, as in versus={_rounded(column.dose.centre, 2):g} or "
                f"versus={OBSERVED!r}."
            )
        if keep == 0:
            found[column.name] = 0 if column.bare or column.dose else column.labels[0]
    return OBSERVED if not found else found if kind.event_shape else found[kind.names[0]]


def _example(kind: Treatment) -> dict[str, Any]:
    return {
        c.name: _rounded(c.dose.centre, 2) if c.dose else 1 if c.bare else c.labels[-1]
        for c in kind.columns
    }


def _summary(kind: Treatment) -> str:
    first = kind.columns[0]
    if kind.event_shape:
        return f"the treatments {listed(kind.names)}"
    return f"a dose of {first.name!r}" if first.dose else f"the arms {listed(first.labels)}"


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")
