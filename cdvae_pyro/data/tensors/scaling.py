"""The outcome's support, and the units in which a model sees it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from torch import Tensor

from cdvae_pyro.data.tensors.spikes import find_spikes
from cdvae_pyro.errors import PanelError

if TYPE_CHECKING:
    from cdvae_pyro.data.panel import Panel

Support = Literal["real", "positive", "count", "binary"]

#: For each support, the values it holds and the families made for it; narrowest first.
SUPPORTS: dict[Support, tuple[str, str]] = {
    "binary": ("0 or 1", "'bernoulli'"),
    "count": ("a whole number from 0 up", "'poisson' or 'negative_binomial'"),
    "positive": ("above 0", "'lognormal' or 'gamma'"),
    "real": ("any number", "'normal' or 'student_t'"),
}


def _outside(outcome: np.ndarray, support: Support) -> np.ndarray:
    match support:
        case "binary":
            inside = (outcome == 0) | (outcome == 1)
        case "count":
            inside = (outcome >= 0) & (outcome == np.floor(outcome))
        case "positive":
            inside = outcome > 0
        case "real":
            inside = np.isfinite(outcome)
    return ~inside & ~np.isnan(outcome)


def check_support(panel: Panel, support: Support) -> None:
    """Refuse outcomes that a likelihood with this support cannot have produced."""
    if panel.exposure is not None and support != "count":
        raise PanelError(
            f"The exposure {panel.columns.exposure!r} applies only to counts. "
            f"Use likelihood={SUPPORTS['count'][1]}, or leave exposure= out."
        )
    outside = _outside(panel.outcome, support)
    if outside.any():
        row = int(outside.argmax())
        suited = next(name for name in SUPPORTS if not _outside(panel.outcome, name).any())
        raise PanelError(
            f"Outcome {panel.columns.outcome!r} is {panel.outcome[row]:g} in {panel.where(row)}, "
            f"but this likelihood needs every outcome to be {SUPPORTS[support][0]}. "
            f"Try likelihood={SUPPORTS[suited][1]}."
        )


def linked(outcome: Tensor, support: Support) -> Tensor:
    """Put outcomes roughly on the scale of the linear predictor, keeping them finite."""
    match support:
        case "binary":
            return 2 * outcome - 1
        case "count":
            return (outcome + 0.5).log()
        case "positive":
            return outcome.log()
        case "real":
            return outcome


@dataclass(frozen=True)
class OutcomeScale:
    """How outcomes map to the model's units, and the simple autoregression it starts from.

    A real outcome is centred and divided by the size of its one-step changes, so that a near
    random walk is no harder to fit than noise. A positive one is divided by its geometric mean.
    Counts and binary outcomes are left alone.

    Attributes
    ----------
    shift, scale
        ``outcome = shift + scale * modelled outcome``.
    level, persistence
        ``level + persistence * previous linked outcome`` is a first guess of the linear predictor.
    first_level
        The guess for a row with no earlier outcome.
    spread, first_spread
        The typical error of each guess.
    lag_range
        If training had spikes, the range of the other outcomes, to which lags are then held.
    """

    support: Support
    shift: float
    scale: float
    level: float
    persistence: float
    first_level: float
    spread: float
    first_spread: float
    lag_range: tuple[float, float] | None = None

    @classmethod
    def learn(cls, panel: Panel, support: Support, *, lagged: bool) -> OutcomeScale:
        """Read the scale off a training panel; ``lagged`` says whether outcomes are inputs."""
        seen = ~np.isnan(panel.outcome)
        outcome = panel.outcome[seen]
        if outcome.size == 0 or outcome.min() == outcome.max():
            raise PanelError(
                f"Outcome {panel.columns.outcome!r} never varies, so there is no effect to find. "
                "Check that it is the right column."
            )
        if support == "binary":
            log_odds = float(np.log(outcome.mean() / (1 - outcome.mean())))
            return cls(support, 0.0, 1.0, log_odds, 0.0, log_odds, 1.0, 1.0)

        spikes = find_spikes(panel) if support == "real" else np.empty(0, int)
        if len(spikes):
            seen[spikes] = False
            outcome = panel.outcome[seen]
        signal = linked(torch.from_numpy(outcome), support).numpy()
        if panel.exposure is not None:
            signal = signal - np.log(panel.exposure[seen])
        centre = float(signal.mean())
        signal = signal - centre
        unit = np.repeat(np.arange(panel.n_units, dtype=np.int32), panel.lengths)[seen]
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

        if support == "count":
            level += centre * (1 - persistence)
            return cls(support, 0.0, 1.0, level, persistence, first_level + centre, spread, first)
        if support == "positive":
            size = float(np.exp(centre))
            return cls(support, 0.0, size, level, persistence, first_level, spread, first)
        level, first_level, first = level / spread, first_level / spread, first / spread
        lags = (float(signal.min()) / spread, float(signal.max()) / spread) if len(spikes) else None
        return cls(support, centre, spread, level, persistence, first_level, 1.0, first, lags)


def _typical_size(errors: np.ndarray) -> float:
    """The standard deviation of normal errors, estimated so that outliers count less."""
    return float(np.abs(errors - errors.mean()).mean() * np.sqrt(np.pi / 2))
