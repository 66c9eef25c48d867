"""The settings of a mixed-effects model."""

import sys
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, Self

import torch

from cdvae_pyro.arguments import check_choice
from cdvae_pyro.errors import SettingError
from cdvae_pyro.estimators.base import Estimator
from cdvae_pyro.estimators.fit import Fit
from cdvae_pyro.inference import nuts
from cdvae_pyro.inference.schedules import Constant
from cdvae_pyro.inference.stopping import Pace
from cdvae_pyro.inference.training import Objective
from cdvae_pyro.inference.weights import Unweighted
from cdvae_pyro.models.architecture import Linear
from cdvae_pyro.models.priors import Priors
from cdvae_pyro.panel.panel import Panel
from cdvae_pyro.precision import methods_in_float32
from cdvae_pyro.seeding import isolated
from cdvae_pyro.terms import Encoding
from cdvae_pyro.terms.terms import Covariates, Intercept, OutcomeLags, Start, TreatmentLags, Zeros

PACE = Pace(annealing=60, cells=1500, learning_rate=0.06)
#: By default every changing numeric covariate has a random slope, unless there are more than this.
DEFAULT_SLOPES = 12
MOST_SLOPES = 30


@methods_in_float32
@dataclass(frozen=True, repr=False)
class MixedEffects(Estimator):
    """A generalised linear mixed model with correlated random effects::

        η_t = β0 + a0 + γ1 y_t−1 + γ2 y_t−2 + β3 x_t + w_t (β4 + a2 + β1 y_t−1 + (β2 + a1) x_t)

    With arms, a dose or several treatments, each has such a bracket, and the previous row's join
    the baseline. It is unweighted, with β = 1, and returns the same kind of fit as :class:`CDVAE`.

    Parameters
    ----------
    likelihood, members, confounding
        As for :class:`CDVAE`.
    random_slopes : sequence of str, optional
        The covariates that have an a1. By default, the numeric ones that change within units, or
        none if there are more than 12, counted once for each arm and dose. The random intercept a0
        and treatment effect a2 always stay.
    priors : Priors
    """

    _: KW_ONLY
    random_slopes: Sequence[str] | None = None
    priors: Priors = Priors()  # noqa: RUF009 (frozen, so safe to share)
    # It has no terms that could make up for variances which were learned without that news.
    RETRAINS = True

    def __post_init__(self) -> None:
        if not isinstance(self.priors, Priors):
            raise SettingError(
                f"priors must be a Priors, such as Priors(effect=1), not {self.priors!r}."
            )
        slopes = self.random_slopes
        if slopes is not None:
            if not isinstance(slopes, Sequence):
                raise SettingError(f"random_slopes must be a list of covariates, not {slopes!r}.")
            object.__setattr__(
                self, "random_slopes", (slopes,) if isinstance(slopes, str) else tuple(slopes)
            )
        super().__post_init__()

    def fit(self, panel: Panel, *, method: Literal["svi", "nuts"] = "svi", **options: Any) -> Fit:
        """Fit to a panel, with the options of :meth:`CDVAE.fit`.

        Parameters
        ----------
        method : {"svi", "nuts"}
            ``"nuts"`` goes on to sample the exact posterior of the coefficients on the whole panel,
            and draws effects from that. Held-out results still use the variational members.
        """
        check_choice("method", method, ("svi", "nuts"))
        if method == "nuts" and isinstance(panel, Panel):
            nuts.check_size(panel)
        fit, progress = super().fit(panel, **options), options.get("progress")
        if method == "svi":
            return fit
        records, shown = fit.records(panel), sys.stderr.isatty() if progress is None else progress
        with isolated(fit.run.seed), torch.enable_grad():
            return replace(fit, samples=nuts.sample(fit.ensemble, fit.blueprint, records, shown))

    def without(self, covariate: str) -> Self:
        slopes = self.random_slopes and [name for name in self.random_slopes if name != covariate]
        return replace(self, random_slopes=slopes)

    def lags(self) -> int:
        return 2

    def objective(self) -> Objective:
        return Objective(Unweighted(), Constant(), PACE)

    def decoder(self, encoding: Encoding) -> Linear:
        at = encoding.inputs.positions
        shared, lags = at(Intercept, Covariates), at(OutcomeLags)
        lags = [] if encoding.columns.event else lags  # Before an event they are all 0.
        # The classical model of one on-off treatment has no term for its past.
        classical = isinstance(encoding.columns.treatment, str)
        mains = range(0 if classical else len(encoding.treatment.mains))
        earlier = [place for k in mains for place in at(TreatmentLags, column=k)]
        # All rows that have an effect are available, so that cannot modify it.
        spans = [span for c, span in encoding.spans() if c.name == encoding.columns.available]
        constant = [place for span in spans for place in at(Covariates, column=span.start)]
        baseline = (*shared, *earlier, *lags, *at(Zeros, Start))
        effect = (*(place for place in shared if place not in constant), *lags[:1])
        priors, widest = self.priors, 1 / encoding.outcome.spread
        if encoding.outcome.link.exponential and priors == Priors():
            # A coefficient that few rows inform keeps its prior, whose exponential has a huge mean.
            priors = Priors(*(min(scale, widest) for scale in vars(priors).values()))
        return Linear(baseline, effect, (0, *self._slopes(encoding)), priors)

    def _slopes(self, encoding: Encoding) -> list[int]:
        """The positions of the inputs that have a random slope."""
        covariates, names = encoding.covariates, self.random_slopes
        if names is None:
            names = [c.name for c in covariates if c.varies and c.levels is None]
            names = [name for name in names if name not in encoding.columns.design]
            names = names if len(names) * len(encoding.treatment.mains) <= DEFAULT_SLOPES else []
        if unknown := [name for name in names if name not in encoding.columns.covariates]:
            raise SettingError(f"random_slopes names {unknown}, which the panel's covariates lack.")
        spans = [range(span.start, span.stop) for c, span in encoding.spans() if c.name in names]
        at = encoding.inputs.positions
        slopes = [place for span in spans for i in span for place in at(Covariates, column=i)]
        if (count := len(slopes) * len(encoding.treatment.mains)) > MOST_SLOPES:
            raise SettingError(
                f"random_slopes asks for {count} slopes; the limit is {MOST_SLOPES}."
            )
        return slopes
