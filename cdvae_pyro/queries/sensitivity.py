"""How strong a hidden confounder must be to matter.

The bounds are those of Chernozhukov, Cinelli, Newey, Sharma and Syrgkanis, "Long story short:
omitted variable bias in causal machine learning".
"""

import math
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import stdtrit

from cdvae_pyro.errors import SettingError
from cdvae_pyro.queries.scores import Terms

_BENCHMARK = ["cf_y", "cf_d", "moved"]


@dataclass(frozen=True, repr=False)
class Sensitivity:
    """Bounds on an average effect, had a confounder been left out. Print it for a sentence.

    A confounder's strength is two shares: ``cf_y`` of the variance that is left in the outcome,
    and ``cf_d`` of the variance that the inverse-propensity weights would have with it.

    Attributes
    ----------
    name : str
    estimate : float
    benchmarks : pandas.DataFrame
        For each covariate named: the ``cf_y`` and ``cf_d`` that it adds, how far leaving it out
        ``moved`` the estimate, and the :meth:`bounds` under a hidden one as strong.
    """

    name: str
    estimate: float
    #: The bias at a strength of 1, and a bound's variance as a polynomial in its signed strength.
    scale: float
    variance: np.polynomial.Polynomial
    #: How many standard errors an interval reaches.
    reach: float
    benchmarks: pd.DataFrame

    @classmethod
    def of(
        cls, name: str, terms: Terms, without: Mapping[str, Terms], scale: float, prob: float
    ) -> Self:
        """From an average's terms, those ``without`` each benchmark, and the outcome's scale."""
        below, at, above = (terms.average(bias) for bias in (-1.0, 0.0, 1.0))
        squares = [(scale * each.se) ** 2 for each in (below, at, above)]
        variance = np.polynomial.Polynomial.fit([-1, 0, 1], squares, 2)
        sizes = scale * at.estimate, scale * (above.estimate - at.estimate)
        found = cls(name, *sizes, variance, stdtrit(at.freedom, (1 + prob) / 2), pd.DataFrame())
        lines = {}
        for covariate, short in without.items():
            long_y, long_d, short_y, short_d = (
                x.mean() for t in (terms, short) for x, _ in t.variances
            )
            shares = np.clip([short_y / long_y - 1, long_d / short_d - 1], 0, 0.99)
            moved = scale * (short.average().estimate - at.estimate)
            lines[covariate] = [*shares, moved, *found.bounds(*shares)]
        columns = [*_BENCHMARK, *found.bounds(0, 0).index]
        table = pd.DataFrame.from_dict(lines, "index", columns=columns).rename_axis("covariate")
        return replace(found, benchmarks=table)

    @staticmethod
    def strength(cf_y: Any, cf_d: Any) -> Any:
        """What the largest bias is in proportion to."""
        return np.sqrt(cf_y * cf_d / (1 - cf_d))

    @property
    def robustness_value(self) -> float:
        """The least share, as both ``cf_y`` and ``cf_d``, that could bring the estimate to 0."""
        return self._share_that_reaches_zero("least", "most")

    @property
    def interval_robustness_value(self) -> float:
        """The least share that could bring its interval to 0."""
        return self._share_that_reaches_zero("lower", "upper")

    def bounds(self, cf_y: float, cf_d: float, rho: float = 1.0) -> pd.Series:
        """The ``least`` and ``most`` that the effect can be, and ``lower`` and ``upper`` limits.

        Parameters
        ----------
        cf_y, cf_d : float
            The confounder's two shares, from 0 to below 1.
        rho : float
            The correlation between what it adds to the outcome and to the weights; 1 is the worst.
        """
        numbers = all(isinstance(value, Real) for value in (cf_y, cf_d, rho))
        if not (numbers and 0 <= cf_y < 1 and 0 <= cf_d < 1 and -1 <= rho <= 1):
            raise SettingError(
                "cf_y and cf_d are shares from 0 to below 1, such as 0.05 for 5%, and rho lies "
                f"from -1 to 1; these are {cf_y!r}, {cf_d!r} and {rho!r}."
            )
        signed = np.array([-1, 1]) * abs(rho) * self.strength(cf_y, cf_d)
        ends = self.estimate + self.scale * signed
        limits = ends + np.array([-1, 1]) * self.reach * np.sqrt(self.variance(signed).clip(min=0))
        return pd.Series([*ends, *limits], ["least", "most", "lower", "upper"])

    @property
    def sentence(self) -> str:
        """The robustness values in words."""
        whole, interval = self.robustness_value, self.interval_robustness_value
        rest = (
            f"{interval:.1%} would do for its interval"
            if interval
            else "its interval holds 0 already"
        )
        return (
            f"To bring the {self.name} from {self.estimate:.3g} to 0, a hidden confounder would "
            f"have to explain {whole:.1%} of what is left unexplained in both the treatment and "
            f"the outcome; {rest}."
        )

    def __repr__(self) -> str:
        table = [self.benchmarks.to_string(float_format="{:.3g}".format)] * (
            not self.benchmarks.empty
        )
        return "\n".join([textwrap.fill(self.sentence, 96), *table])

    def _share_that_reaches_zero(self, below: str, above: str) -> float:
        def left(share: float) -> float:
            ends = self.bounds(share, share)
            return ends[below] if self.estimate > 0 else -ends[above]

        most = math.nextafter(1, 0)
        return 0.0 if left(0) <= 0 else 1.0 if left(most) > 0 else brentq(left, 0, most)
