"""Treatment plans and known covariates, as users write them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cdvae_pyro.arguments import MOST_STEPS, check_whole
from cdvae_pyro.errors import SettingError
from cdvae_pyro.panel.columns import listed
from cdvae_pyro.panel.panel import Panel
from cdvae_pyro.terms import Encoding, Records
from cdvae_pyro.terms.contrasts import Setting, Shift, as_array, by_column, read_settings
from cdvae_pyro.terms.treatment import Treatment

#: From a frame with one row per simulated path to a treatment, or its probabilities, for each.
Rule = Callable[[pd.DataFrame], Any]
#: One sequence for all units, one for each unit, either of those for each treatment, or a rule.
type Plan = ArrayLike | Shift | pd.DataFrame | Mapping[Any, Any] | Rule


@dataclass(frozen=True)
class Regimen:
    """Everything that is fixed in advance for the periods of a plan."""

    horizon: int
    #: Each a ``(unit, step, column)`` setting or a rule.
    plans: list[Setting | Rule]
    #: For some covariates, their value columns, ``(unit, step, column)``.
    covariates: dict[str, Tensor]
    #: For some of the link's further columns, by position, their values, ``(unit, step)``.
    extra: dict[int, Tensor]

    @classmethod
    def read(
        cls, records: Records, plans: Mapping[str, Plan], known: Any, horizon: int | None
    ) -> Self:
        """Check the user's arguments and line them up with the panel's units."""
        panel, encoding = records.panel, records.encoding
        if known is not None and not isinstance(known, Mapping):
            raise SettingError("known must map column names to values, as in {'price': [9, 9, 8]}.")
        given = {name: _by_unit(f"known[{name!r}]", v, panel) for name, v in (known or {}).items()}
        horizon, read = read_plans(encoding.treatment, panel, plans, given, horizon)
        given = {name: np.broadcast_to(x, (panel.n_units, horizon)) for name, x in given.items()}

        extra, roles = {}, encoding.outcome.link.columns
        for i, name in enumerate(getattr(encoding.columns, role) for role in roles):
            if name is not None and name in given:
                extra[i] = torch.from_numpy(_numbers(name, given.pop(name))).float()
                if not (extra[i] > 0).all():
                    raise SettingError(f"known[{name!r}] must be positive.")
        return cls(horizon, read, _covariate_columns(given, encoding), extra)


def read_plans(
    kind: Treatment,
    panel: Panel,
    plans: Mapping[str, Plan],
    known: dict,
    horizon: int | None,
    default: int | None = None,
) -> tuple[int, list[Setting | Rule]]:
    """The number of steps that these and any ``known`` tables agree on, and each plan."""
    fixed = {n: _setting(n, plan, kind, panel) for n, plan in plans.items() if not callable(plan)}
    tables = [*((name, setting.add[..., 0]) for name, setting in fixed.items()), *known.items()]
    if horizon is None and not any(table.ndim for _, table in tables):
        horizon = default and min(default, MOST_STEPS)
    steps = _horizon(tables, horizon)
    return steps, [
        plan if callable(plan) else Setting(*(x.expand(panel.n_units, steps, -1) for x in fixed[n]))
        for n, plan in plans.items()
    ]


def follow(
    rule: Rule, encoding: Encoding, units: pd.Index, step: int, seen: tuple, coins: np.ndarray
) -> Setting:
    """What a rule sets for each row of a :func:`situation`, by ``(column, row)`` uniform coins."""
    rows = situation(encoding, units, step, *seen)
    try:
        answer = rule(rows)
    except (AttributeError, KeyError) as error:
        error.add_note(f"A rule's frame has the columns {listed(list(rows), 20)}.")
        raise
    setting = read_settings(encoding.treatment, "A rule's answer", answer, coins)
    if setting.add.shape[:-1] not in ((), (len(units),)):
        raise SettingError("A rule must return one treatment for each row of its frame.")
    return Setting(*(x.expand(len(units), -1) for x in setting))


def situation(
    encoding: Encoding, units: pd.Index, step: int, covariates: Tensor, w: Tensor, y: Tensor
) -> pd.DataFrame:
    """What a rule sees: for each path its covariates, and the treatments and outcome before."""
    columns: dict[str, Any] = {"unit": units, "step": step}
    for column, values in zip(encoding.treatment.columns, w.numpy().T, strict=True):
        if column.labels and not column.bare:
            labels = pd.Index(column.labels)
            numbers = pd.to_numeric(labels, errors="coerce")
            codes = np.nan_to_num(values, nan=-1).astype(int)
            values = pd.Categorical.from_codes(codes, labels if numbers.hasnans else numbers)
        columns[f"previous_{column.name if w.shape[1] > 1 else 'treatment'}"] = values
    columns["previous_outcome"] = y.numpy()
    for covariate, span in encoding.spans():
        raw = covariate.raw(covariates[:, span]).numpy()
        if covariate.levels is None:
            # Rounded to float32's grain, so that an indicator compares equal to 0 and 1 again.
            digits = 5 - int(np.floor(np.log10(covariate.scale[0])))
            columns[covariate.name] = raw[:, 0].round(digits)
        else:
            codes = np.column_stack([1 - raw.sum(1), raw]).argmax(1)
            levels = pd.Index(covariate.levels)
            levels = pd.to_numeric(levels) if covariate.numbered else levels
            columns[covariate.name] = pd.Categorical.from_codes(codes, levels)
    return pd.DataFrame(columns)


def _setting(name: str, plan: Any, kind: Treatment, panel: Panel) -> Setting:
    if isinstance(plan, Setting):
        return plan
    if not by_column(kind, plan):
        if isinstance(plan, Mapping) and any(key in kind.names for key in plan):
            return read_settings(kind, name, plan)  # which says what else it names
        return read_settings(kind, name, _by_unit(name, plan, panel))
    if any(callable(plan[key]) for key in plan):
        raise SettingError(f"{name} must be one rule, which returns a mapping by treatment.")
    return read_settings(kind, name, {k: _by_unit(f"{name}[{k!r}]", plan[k], panel) for k in plan})


def _by_unit(name: str, values: Any, panel: Panel) -> np.ndarray:
    """One value, a sequence, or ``(unit, step)`` values in the order of ``panel.units``."""
    try:
        if isinstance(values, pd.Series) and values.index.name == panel.columns.unit:
            values = values.to_frame()  # one step for each unit, not one sequence for all
        elif (
            isinstance(values, pd.Series)
            and len(values) == panel.n_units > 1
            and panel.units.isin(values.index).all()
        ):
            raise ValueError("a Series over the units is ambiguous; pass list(...) or .to_frame()")
        if isinstance(values, Mapping):
            values = pd.DataFrame.from_dict(dict(values), orient="index")
        if isinstance(values, pd.DataFrame):
            missing = panel.units.difference(values.index, sort=False)
            if len(missing):
                raise ValueError(f"it has no row for the unit {missing.tolist()[0]!r}")
            values = values.reindex(panel.units)
        table = as_array(values)
    except (ValueError, TypeError) as error:
        raise SettingError(
            f"{name} cannot be read as one sequence for each unit: {error}."
        ) from error
    if table.ndim > 2 or (table.ndim == 2 and len(table) != panel.n_units):
        raise SettingError(
            f"{name} must be a sequence, or one for each of the {panel.n_units:,} units, but has "
            f"the shape {table.shape}."
        )
    return table


def _horizon(tables: list[tuple[str, Any]], horizon: int | None) -> int:
    lengths = {name: table.shape[-1] for name, table in tables if table.ndim}
    if horizon is not None:
        lengths["horizon"] = horizon
    if not lengths:
        raise SettingError(
            "A rule or a single value does not say how many periods to plan for. Pass horizon=."
        )
    for name, length in lengths.items():
        check_whole(f"The number of steps in {name}", length, 1, MOST_STEPS)
    if len(set(lengths.values())) > 1:
        raise SettingError(f"Every sequence must cover the same number of periods: {lengths}.")
    return next(iter(lengths.values()))


def _numbers(name: object, values: np.ndarray) -> np.ndarray:
    numbers = pd.to_numeric(values.ravel(), errors="coerce").astype(float).reshape(values.shape)
    if not np.isfinite(numbers).all():
        raise SettingError(f"known[{name!r}] must hold finite numbers.")
    return numbers


def _covariate_columns(given: dict[str, np.ndarray], encoding: Encoding) -> dict[str, Tensor]:
    covariates, columns = {c.name: c for c in encoding.covariates}, {}
    for name, values in given.items():
        if name not in covariates:
            raise SettingError(f"known names {name!r}, but the covariates are {list(covariates)}.")
        levels = covariates[name].levels
        if levels is None:
            numbers, role = _numbers(name, values), encoding.columns.design.get(name)
            if role and not ((numbers >= 0) & (numbers <= 1)).all():
                raise SettingError(f"known[{name!r}] is the {role}, and must lie from 0 to 1.")
        else:
            numbers = pd.Index(levels).get_indexer(values.astype(str).ravel()).reshape(values.shape)
            if (numbers < 0).any():
                raise SettingError(f"known[{name!r}] must hold only the levels {list(levels)}.")
        columns[name] = torch.from_numpy(covariates[name].standardise(numbers))
    return columns
