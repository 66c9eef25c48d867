"""Measuring a hidden confounder against covariates, by fitting again without each."""

from dataclasses import asdict, replace
from typing import Any

from pandas.api.types import is_list_like

from cdvae_pyro.errors import PanelError, SettingError
from cdvae_pyro.panel.columns import listed
from cdvae_pyro.panel.panel import Panel
from cdvae_pyro.queries.averages import gather
from cdvae_pyro.queries.scores import Target
from cdvae_pyro.queries.sensitivity import Sensitivity
from cdvae_pyro.terms.contrasts import Contrast


def sensitivity(
    fit: Any,
    panel: Panel,
    names: Any,
    contrast: Contrast,
    target: Target,
    prob: float,
) -> Sensitivity:
    """A :class:`Fit`'s sensitivity. Every fit is judged on the rows that this one supports."""
    columns, outcome = fit.encoding.columns, fit.encoding.outcome
    names = [] if names is None else list(names) if is_list_like(names) else [names]
    optional = [name for name in columns.covariates if name not in columns.design]
    if unknown := [name for name in names if name not in optional]:
        raise SettingError(
            f"benchmark names {listed(unknown)}, but the covariates are "
            f"{listed(optional) or 'none'}."
        )
    (scores,) = gather(fit.posterior, fit.records(panel), [contrast.sides])[1]
    if reason := scores.obstacle(contrast.names):
        raise PanelError(f"There is no average effect to bound: {reason}.")

    without = {}
    for name in names:
        others = tuple(other for other in columns.covariates if other != name)
        fewer = Panel(panel.frame, **asdict(replace(panel.columns, covariates=others)))
        short = fit.estimator.without(name).fit(fewer, seed=fit.run.seed)
        if short.run.stopped == "interrupted":
            raise KeyboardInterrupt
        (own,) = gather(short.posterior, short.records(fewer), [contrast.sides])[1]
        without[name] = own._replace(supported=scores.supported).terms(target)
    plain = isinstance(columns.treatment, str) and contrast.sides[0].add.tolist() == [1]
    among = {"all": "", "treated": " on the treated", "overlap": " under overlap weights"}[target]
    name = "average effect" + f" of {contrast}" * (not plain) + among
    found = Sensitivity.of(name, scores.terms(target), without, outcome.scale, prob)
    found.benchmarks.attrs["confounding"] = fit.posterior.confounding
    return found
