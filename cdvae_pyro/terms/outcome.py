"""The units in which a model sees the outcome, and its first guess of each one."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from cdvae_pyro.errors import PanelError
from cdvae_pyro.likelihoods.links import LINKS, Link, Units
from cdvae_pyro.panel.panel import Panel
from cdvae_pyro.terms.covariates import carry_forward
from cdvae_pyro.terms.spikes import find_spikes
from cdvae_pyro.terms.terms import AnyTerm, Sizes


def regrowth(panel: Panel) -> np.ndarray:
    """The sorted rows whose outcome is above 0 although their unit's latest one was 0."""
    rows = np.flatnonzero(~np.isnan(panel.outcome))
    outcome, follows = panel.outcome[rows], np.diff(panel.unit_of_row[rows]) == 0
    return rows[1:][follows & (outcome[:-1] == 0) & (outcome[1:] > 0)]


def extra_columns(panel: Panel, link: Link) -> Tensor:
    """The ``(row, column)`` values that a link reads, once the panel is known to suit the link."""
    if panel.exposure is not None and "exposure" not in link.columns:
        raise PanelError(
            f"The exposure {panel.columns.exposure!r} applies only to counts. "
            f"Use likelihood={LINKS['count'].families}, or leave exposure= out."
        )
    blank = np.isnan(panel.outcome)
    if not (possible := link.admits(panel.outcome) | blank).all():
        row = int(possible.argmin())
        suited = next(
            other for other in LINKS.values() if other.admits(panel.outcome[~blank]).all()
        )
        raise PanelError(
            f"Outcome {panel.columns.outcome!r} is {panel.outcome[row]:g} in {panel.where(row)}, "
            f"but this likelihood needs every outcome to be {link.values}. "
            f"Try likelihood={suited.families}."
        )
    if link.relative and len(rows := regrowth(panel)):
        raise PanelError(
            f"Outcome {panel.columns.outcome!r} rises from 0 in {panel.where(int(rows[0]))}, which "
            "growth by shares cannot do. If that 0 is a slip, blank it; if not, use "
            f"likelihood={LINKS['hurdle'].families}."
        )
    extra = torch.ones(len(panel), len(link.columns))
    for i, role in enumerate(link.columns):
        if (values := getattr(panel, role)) is not None:
            extra[:, i] = torch.tensor(carry_forward(values, panel)).nan_to_num(1.0)
    return extra


@dataclass(frozen=True)
class OutcomeScale:
    """How outcomes map to the model's units, and the simple autoregression it starts from."""

    #: The name of the link.
    kind: str
    #: ``outcome = shift + scale * modelled outcome``.
    shift: float
    scale: float
    #: ``level + persistence * previous linked outcome`` is a first guess of the linear predictor.
    level: float
    persistence: float
    #: The guess for a row with no earlier outcome.
    first_level: float
    #: The typical error of each guess.
    spread: float
    first_spread: float
    #: A range to which lags are held, if training had spikes or the link is relative.
    lag_range: tuple[float, float] | None
    #: The log odds of an outcome above 0, if the link has a hurdle.
    log_odds: float

    @property
    def link(self) -> Link:
        """The likelihood's link."""
        return LINKS[self.kind]

    @property
    def units(self) -> Units:
        """The shift and scale from the model's outcome to the data's."""
        return self.shift, self.scale

    @property
    def eta_units(self) -> Units:
        """The shift and scale from the model's η to the data's."""
        return self.link.eta_units(*self.units)

    @property
    def hurdle(self) -> Self:
        """The scale of those log odds."""
        return self.binary(self.log_odds)

    @classmethod
    def binary(cls, log_odds: float) -> Self:
        """The scale of a 0 or 1, which is too coarse to be the next one's first guess."""
        return cls("binary", 0.0, 1.0, log_odds, 0.0, log_odds, 1.0, 1.0, None, 0.0)

    def log_jacobian(self, outcome: Tensor) -> Tensor:
        """What to subtract from the log densities of these outcomes, for the data's own units."""
        return math.log(self.scale) * ((outcome > 0) | (not self.link.hurdle))

    def signal(self, outcome: Tensor, extra: Tensor) -> Tensor:
        """Outcomes in the model's units, as they enter later histories."""
        signal = self.link(outcome) - self.link.offset(extra)
        return signal if self.lag_range is None else signal.clamp(*self.lag_range)

    @classmethod
    def learn(cls, panel: Panel, link: Link, extra: Tensor, *, lagged: bool) -> Self:
        """Read the scale off a training panel; ``lagged`` says whether outcomes are inputs."""
        seen = ~np.isnan(panel.outcome)
        outcome = panel.outcome[seen]
        if outcome.size == 0 or outcome.min() == outcome.max():
            raise PanelError(
                f"Outcome {panel.columns.outcome!r} never varies, so there is no effect to find. "
                "Check that it is the right column."
            )
        log_odds = math.log(
            max(int(np.sum(outcome > 0)), 0.5) / max(int(np.sum(outcome <= 0)), 0.5)
        )
        if link is LINKS["binary"]:
            return cls.binary(log_odds)
        if link.relative:
            return cls._relative(panel, link)

        spikes = np.empty(0, int) if link.compression else find_spikes(panel)
        signal = (link(torch.tensor(panel.outcome)) - link.offset(extra)).numpy()
        seen = np.isfinite(signal)
        seen[spikes] = False
        if link.hurdle and np.ptp(signal[seen]) == 0:
            raise PanelError(
                f"Outcome {panel.columns.outcome!r} has only one value above 0, so there is no "
                "amount to model. Code it as 0 and 1, or use likelihood='normal'."
            )
        signal = signal[seen]
        centre, unit = float(signal.mean()), panel.unit_of_row[seen]
        signal -= centre
        follows = np.concatenate([[False], unit[1:] == unit[:-1]])
        now, before = signal[follows], signal[np.roll(follows, -1)]
        overall = _typical_size(signal)
        level, persistence, spread = 0.0, 0.0, overall
        if lagged and now.size > 2 and before.std() > 0:
            persistence = float(np.clip(np.cov(now, before)[0, 1] / before.var(ddof=1), -1, 1))
            level = float(now.mean() - persistence * before.mean())
            spread = max(_typical_size(now - level - persistence * before), 1e-3 * overall)
        first = max(_typical_size(signal[~follows]), spread) if lagged else spread
        first_level = float(signal[~follows].mean()) if lagged else 0.0

        units = link.units(centre, spread)
        origin, size = link.eta_units(*units)
        level = (level + (centre - origin) * (1 - persistence)) / size
        first_level = (first_level + (centre - origin)) / size
        # Rounded outward, because the two extremes are single rows' values.
        held = float(math.floor(signal.min() / size)), float(math.ceil(signal.max() / size))
        guesses = level, persistence, first_level, spread / size, first / size
        return cls(
            link.name, *units, *guesses, held if len(spikes) else None, log_odds * link.hurdle
        )

    @classmethod
    def _relative(cls, panel: Panel, link: Link) -> Self:
        seen = ~np.isnan(panel.outcome)
        outcome, logs = panel.outcome[seen], np.log(panel.outcome[panel.outcome > 0])
        outcome, logs = outcome / (size := math.exp(logs.mean())), logs - logs.mean()
        follows = np.diff(panel.unit_of_row[seen], prepend=-1) == 0
        pairs = np.flatnonzero(follows & (np.roll(outcome, 1) > 0))
        if len(pairs) < 2:
            raise PanelError(
                f"Growth is from one outcome to the next, but hardly any {panel.columns.outcome!r} "
                "follows one above 0. Try likelihood='lognormal' or 'hurdle_lognormal'."
            )
        ratios, first = outcome[pairs] / outcome[pairs - 1], outcome[~follows]
        spread = max(_typical_size(ratios), 1e-4)
        guesses = (
            float(ratios.mean()),
            0.0,
            float(first.mean()),
            spread,
            max(float(first.std()), spread),
        )
        return cls(link.name, 0.0, size, *guesses, (float(math.floor(logs.min())), math.inf), 0.0)

    def given(self, previous: Tensor) -> dict[str, Tensor]:
        """What the likelihood takes besides the decoder's predictors."""
        if not self.link.relative or self.lag_range is None:
            return {}
        return {
            "previous": previous,
            "least": torch.full_like(previous, math.exp(self.lag_range[0])),
        }


def step_sizes(panel: Panel, scale: OutcomeScale, extra: Tensor) -> list[AnyTerm]:
    """How the size of a step follows the outcome before it, by Laplace maximum likelihood.

    It is linear in that outcome, so it does not matter where the outcome's zero is.
    """
    if scale.link.discrete or scale.link.relative:
        return []
    outcome = torch.from_numpy((panel.outcome - scale.shift) / scale.scale)
    signal = scale.signal(outcome, extra).nan_to_num(math.nan, neginf=math.nan).numpy()
    steps = np.abs(np.diff(signal))
    arms = panel.by_column[:, [bool(labels) for labels in panel.labels.values()]]
    same = (np.diff(panel.unit_of_row) == 0) & (np.diff(arms, axis=0) == 0).all(1)
    rows = np.flatnonzero(same & (steps >= 0))
    rows = rows[:: len(rows) // 100_000 + 1]
    if len(rows) < 20 or not steps[rows].any():
        return []
    before, steps = signal[rows], steps[rows]
    origin = float(np.unique(before)[:3].mean())
    above = (before - origin).clip(min=0)
    floors = np.geomspace(1e3, 1e-4, 29) * max(above.mean(), 1e-6)
    sizes = above + floors[:, None]
    sizes /= np.exp(np.log(sizes).mean(1, keepdims=True))
    typical = (steps / sizes).mean(1)
    best = int(typical.argmin())
    slope = float(sizes[best, 0] / (above[0] + floors[best]))
    return [Sizes(origin, float(slope * floors[best]), slope, float(typical[best]), 2.0)]


def _typical_size(errors: np.ndarray) -> float:
    """The standard deviation of normal errors, estimated so that outliers count less."""
    return float(np.abs(errors - errors.mean()).mean() * np.sqrt(np.pi / 2))
