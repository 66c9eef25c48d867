"""How each kind of outcome relates to the linear predictor η."""

import math

import numpy as np
import torch
from torch import Tensor

#: A shift and a scale: ``value in the data = shift + scale * value in the model``.
Units = tuple[float, float]


class Link:
    """All that the rest of the library needs to know about a kind of outcome.

    This one is for any number. η is the outcome itself, in units of its one-step error, so that a
    near random walk is no harder to fit than noise.
    """

    #: The ``support`` that selects it; and, for messages, its values and the families made for it.
    name, values, families = "real", "any number", "'normal' or 'student_t'"
    #: Names the scale of η, if that is a log or logit. No outcome is far away on such a scale.
    compression = ""
    discrete = False
    #: The least and the most that a mean outcome can be.
    bounds = -math.inf, math.inf
    #: Whether outcomes grow exponentially in η, so that a few draws can decide a mean.
    exponential = False
    #: Whether 0 is an outcome apart, with log odds of its own. η is then about the others.
    hurdle = False
    #: The further roles of a panel that it reads. A panel that lacks one has 1 in every row.
    columns: tuple[str, ...] = ()
    #: Whether η multiplies the outcome before. Its families then also take ``previous``, which is
    #: that outcome, and ``least``, about the smallest in training.
    relative = False

    def admits(self, outcome: np.ndarray) -> np.ndarray:
        """Whether each outcome is possible."""
        return np.isfinite(outcome)

    def __call__(self, outcome: Tensor) -> Tensor:
        """Outcomes as later rows remember them. Only a hurdle's zeros are not finite."""
        return outcome

    def on_eta(self, outcome: Tensor, previous: Tensor | None) -> Tensor:
        """Outcomes roughly on the scale of η."""
        return self(outcome)

    def offset(self, extra: Tensor) -> Tensor:
        """What the ``(..., column)`` values of :attr:`columns` add to η."""
        return extra.new_zeros(extra.shape[:-1])

    def units(self, centre: float, spread: float) -> Units:
        """The outcome's units, from the mean and the one-step error of its linked values."""
        return (0.0, 1.0) if self.discrete else (centre, spread)

    def eta_units(self, shift: float, scale: float) -> Units:
        """The units of η that go with those of the outcome."""
        return shift, scale

    def lag_units(self, shift: float, scale: float) -> Units:
        """The units in which a coefficient of an earlier outcome is reported."""
        return self.eta_units(shift, scale)

    def error_size(self, expected: Tensor) -> Tensor:
        """Roughly how large an error goes with each expected outcome."""
        return torch.ones_like(expected)


class Log(Link):
    """η is the log of the outcome over its geometric mean."""

    name, values, families = "positive", "above 0", "'lognormal' or 'gamma'"
    compression, exponential, bounds = " on the log scale", True, (0, math.inf)

    def admits(self, outcome: np.ndarray) -> np.ndarray:
        return outcome > 0

    def __call__(self, outcome: Tensor) -> Tensor:
        return outcome.log()

    def units(self, centre: float, spread: float) -> Units:
        return 0.0, math.exp(centre)

    def eta_units(self, shift: float, scale: float) -> Units:
        return math.log(scale), 1.0

    def error_size(self, expected: Tensor) -> Tensor:
        return expected + expected.sqrt()


class LogOrZero(Log):
    """η is the log of an amount, if there is any."""

    name, values, families = "hurdle", "0 or more", "'hurdle_lognormal' or 'hurdle_gamma'"
    hurdle = True

    def admits(self, outcome: np.ndarray) -> np.ndarray:
        return outcome >= 0


class Ratio(Log):
    """η is the outcome over the one before, and the outcome is over its geometric mean."""

    name, values, families = "growth", "0 or more", "'growth'"
    compression, relative, admits = " as a ratio", True, LogOrZero.admits

    def __call__(self, outcome: Tensor) -> Tensor:
        return outcome.clamp(min=1e-30).log()

    def on_eta(self, outcome: Tensor, previous: Tensor | None) -> Tensor:
        assert previous is not None
        return outcome / previous

    def eta_units(self, shift: float, scale: float) -> Units:
        return 0.0, 1.0

    def lag_units(self, shift: float, scale: float) -> Units:
        return math.log(scale), 1.0

    def error_size(self, expected: Tensor) -> Tensor:
        return super().error_size(expected.abs() + 1e-30)


class LogRate(Link):
    """η is the log of a count's rate times its exposure."""

    name, values, families = "count", "a whole number from 0 up", "'poisson' or 'negative_binomial'"
    compression, exponential, error_size = Log.compression, True, Log.error_size
    discrete, columns, bounds = True, ("exposure",), Log.bounds

    def admits(self, outcome: np.ndarray) -> np.ndarray:
        return (outcome >= 0) & (outcome == np.floor(outcome))

    def __call__(self, outcome: Tensor) -> Tensor:
        return (outcome + 0.5).log()

    def offset(self, extra: Tensor) -> Tensor:
        return extra[..., 0].log()


class Logit(Link):
    """η is the log odds of a 1."""

    name, values, families = "binary", "0 or 1", "'bernoulli'"
    compression, discrete, bounds = " in log odds", True, (0, 1)

    def admits(self, outcome: np.ndarray) -> np.ndarray:
        return (outcome == 0) | (outcome == 1)

    def __call__(self, outcome: Tensor) -> Tensor:
        return 2 * outcome - 1

    def lag_units(self, shift: float, scale: float) -> Units:
        return 0.5, 0.5


#: By name, the narrowest first but for the last.
LINKS = {link.name: link for link in (Logit(), LogRate(), Log(), LogOrZero(), Link(), Ratio())}
