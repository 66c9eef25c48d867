"""What simulated paths come to: each unit's forecasts and expectations, and the mean of all."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cdvae_pyro.arguments import check_size
from cdvae_pyro.errors import SettingError
from cdvae_pyro.panel.columns import Columns, listed
from cdvae_pyro.queries.draws import Draws, Planned
from cdvae_pyro.queries.rollouts import Rollout
from cdvae_pyro.seeding import seeded

#: Paths per draw of an expectation: two mirrored pairs, whose gap measures the Monte Carlo error.
COPIES = 4
#: A step is supported if at least this share of its paths stayed within the data's support.
LEAST_SUPPORT = 0.9


def asks_for_risk(columns: Columns, outcome: str | None) -> bool:
    """Whether the column that a user named, by default the outcome, is an event's."""
    if outcome not in (None, *(known := [columns.outcome, *filter(None, [columns.ends])])):
        raise SettingError(
            f"outcome= must be {listed(known)}, not {outcome!r}. An event beside the outcome is "
            "named by the panel's ends=."
        )
    return columns.ending == (outcome or columns.outcome)


def forecast(rollout: Rollout, outcome: str | None) -> Draws:
    """Outcomes under the only plan, noise included."""
    columns = rollout.records.encoding.columns
    risk = asks_for_risk(columns, outcome)
    values, supported = _simulate(rollout, risk, copies=1)
    if len(values) > 1:
        values = np.concatenate([values[:1], values[1:].mean(-1, keepdims=True)], -1)
    shift, scale = (0, 1) if risk else rollout.records.encoding.outcome.units
    found = values[0].astype(np.float64) * scale + shift
    whole = np.ones(supported.shape)
    name = outcome or columns.outcome
    return _result(rollout, name, supported, (found, whole), (found.cumsum(1), whole))


def expectation(rollout: Rollout, outcome: str | None) -> Draws:
    """The expected outcome under the first plan, minus that under any second."""
    columns, alone = rollout.records.encoding.columns, len(rollout.plans) == 1
    risk = asks_for_risk(columns, outcome)
    pairs, supported = _simulate(rollout, risk, COPIES)
    shift, scale = (0, 1) if risk else rollout.records.encoding.outcome.units
    pairs = pairs.astype(np.float64) * scale + shift * alone
    name = f"{'expected' if alone else 'effect of the plan on'} {outcome or columns.outcome}"
    return _result(rollout, name, supported, _expectation(pairs), _expectation(pairs.cumsum(2)))


@torch.no_grad()
def mean_course(rollout: Rollout, risk: bool, news: Tensor | None) -> np.ndarray:
    """``(step, draw)``: the risk so far, or the mean outcome among the units that remain.

    ``news`` adds to all units' traits, ``(step, draw, side, trait)``.
    """
    totals = torch.zeros(2, rollout.draws, rollout.regimen.horizon, dtype=torch.float64)
    for own, drawn in rollout.pieces(2):
        paths = rollout.run(
            drawn, rollout.regimen.plans[0], 2, None if news is None else news[:, own]
        )
        weights = torch.ones_like(paths.reached) if risk else paths.reached
        values = paths.endings.cumsum(-1) if risk else paths.outcomes
        totals[:, own] += torch.stack([values * weights, weights]).sum((2, 3))
    shift, scale = (0, 1) if risk else rollout.records.encoding.outcome.units
    return shift + scale * (totals[0] / totals[1]).T.numpy()


@torch.no_grad()
def _simulate(rollout: Rollout, risk: bool, copies: int) -> tuple[np.ndarray, np.ndarray]:
    """Values ``(kind, unit, step, draw)``, and whether each ``(unit, step)`` is supported.

    The kinds are the mirrored pairs of copies or, for one copy, what :func:`with_means` gives.
    """
    encoding, plans, draws = rollout.records.encoding, rollout.regimen.plans, rollout.draws
    shape = len(rollout.units), rollout.regimen.horizon
    check_size(10 * shape[0] * shape[1], draws, "Ask for fewer draws, units or steps.")
    kinds = copies // 2 or 1 + (encoding.outcome.link.exponential and not risk)
    values, within = np.empty((kinds, *shape, draws), np.float32), np.zeros((len(plans), *shape))
    for own, drawn in rollout.pieces(copies):
        runs = [rollout.run(drawn, plan, copies) for plan in plans]
        result, *other = (paths.endings if risk else paths.outcomes for paths in runs)
        if risk and copies == 1:
            with seeded(*drawn.key):
                passed = result.cumsum(-1) > torch.rand(*result.shape[:-1], 1)
            result = passed.float().diff(dim=-1, prepend=0 * result[..., :1])
        result = result - other[0] if other else result
        if other and drawn.disagreement and (encoding.columns.event or not risk):
            apart = drawn.disagreement.by_step([paths.first for paths in runs], drawn.theta)
            result += apart[:, None] * (runs[0].reached if risk else 1)
        # Copy c mirrors copy c + copies / 2.
        result = result.unflatten(1, (min(copies, 2), -1)).mean(1)
        places = np.searchsorted(rollout.units, drawn.units)
        values[:, places, :, own] = result.permute(1, 2, 3, 0).numpy()
        within[:, places] += np.stack([paths.within for paths in runs]) * len(result) / draws
    return values, within.min(0) >= LEAST_SUPPORT


def _result(
    rollout: Rollout, name: str, supported: np.ndarray, *both: tuple[np.ndarray, np.ndarray]
) -> Draws:
    """From what :func:`_expectation` gives for the steps, and for their running totals."""
    panel, units, horizon = rollout.records.panel, rollout.units, rollout.regimen.horizon
    labels = {"unit": panel.units[units].repeat(horizon), "time": rollout.times[0][units].ravel()}
    rows = pd.DataFrame(labels).assign(step=np.tile(np.arange(1, horizon + 1), len(units)))
    latest = panel.frame.iloc[panel.order[panel.starts[units + 1] - 1]]
    found = None
    for label, (values, kept) in zip((f"cumulative {name}", name), both[::-1], strict=True):
        flat = values.reshape(len(rows), -1)
        planned, attrs = Planned(latest, kept.ravel(), found), rollout.posterior.attrs
        found = Draws(label, rows, supported.ravel(), rollout.draws, flat, (0, 1), planned, **attrs)
    return found  # type: ignore[return-value]


def _expectation(pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Average two independent estimates of each draw, and take their noise out of the spread.

    Half their gap is distributed as the error of their mean. The draws are drawn toward their
    centre until that much variance is gone, all but what the centre itself retains. Where a few
    wild draws make up that variance, the others are left as they are. The second result says how
    much of their spread each row's draws have kept.
    """
    values, count = pairs.mean(0), pairs.shape[-1]
    squares = ((pairs[0] - pairs[1]) / 2) ** 2
    noise = squares.mean(-1, keepdims=True)
    # How many draws carry the noise, which is a third of them if it is normal.
    carrying = count * noise**2 / (squares**2).mean(-1, keepdims=True).clip(min=1e-300)
    noise = noise * (20 * (carrying - 2) / count).clip(0, 1)
    centre, variance = values.mean(-1, keepdims=True), values.var(-1, keepdims=True)
    wanted = (variance - noise).clip(min=0) + noise / count
    kept = np.divide(wanted, variance, out=np.ones_like(variance), where=variance > 0)
    kept = np.sqrt(kept.clip(1e-12, 1))
    return centre + kept * (values - centre), kept[..., 0]
