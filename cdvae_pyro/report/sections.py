"""The sections of a report. Each yields its blocks, or raises the reason why it cannot."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from cdvae_pyro import plots
from cdvae_pyro.errors import PanelError
from cdvae_pyro.estimators.comparison import compare
from cdvae_pyro.estimators.mixed import MixedEffects
from cdvae_pyro.plots.sample import Sample
from cdvae_pyro.queries.averages import average_table
from cdvae_pyro.report.blocks import Block, Findings, Picture, Table, Text, as_typed, number
from cdvae_pyro.report.strategies import whole_strategies
from cdvae_pyro.report.subject import PLOTTED_CONTRASTS, Subject
from cdvae_pyro.terms.contrasts import Contrast

PREVIEW_ROWS, PREVIEW_COLUMNS = 6, 12
#: How many units are listed at each end of the ranking, and how many other things are plotted.
EXTREMES, PLOTTED_COVARIATES = 5, 2


def _method(subject: Subject) -> str:
    columns = subject.fit.encoding.columns
    text = f"doubly robust and cross-fitted, with errors clustered by {columns.cluster or 'unit'}."
    if columns.ending:
        text += (
            f" It is about {columns.about}"
            + ", so that mean is a hazard" * bool(columns.event)
            + "."
        )
    if subject.fit.encoding.fixed:
        text += (
            " Treatment is fixed for each unit: the next section compares the arms at all visits."
        )
    return text


def average_effect(subject: Subject) -> Iterator[Block]:
    """The doubly robust averages, overall and by period."""
    fit, panel, columns = subject.fit, subject.sample, subject.panel.columns
    contrasts = subject.contrasts
    if not subject.obvious:
        yield from _several_averages(subject, contrasts)
        return
    overall = fit.average_effect(panel)
    estimate, lower, upper = map(number, overall.iloc[0][["estimate", "lower", "upper"]])
    yield Text(f"{estimate} (90% interval {lower} to {upper})", "headline")
    untreated, treated = fit.encoding.treatment.columns[0].labels
    yield Text(
        f"This is the mean change in {columns.outcome}, within the same period, when "
        f"{columns.title} is {treated} rather than {untreated}. It is {_method(subject)}"
    )
    if left_out := overall.attrs["unsupported"]:
        yield Text(f"It leaves out {left_out:,} rows that have no counterpart in the other arm.")
    if idle := int(np.sum(panel.complete & ~panel.available)):
        yield Text(f"Treatment was not available in {idle:,} rows, which serve only as history.")
    yield from _ratios(subject)
    table = pd.concat([overall, *(fit.average_effect(panel, t) for t in ("treated", "overlap"))])
    table.insert(
        0, "among", ["all supported rows", "treated rows", "rows that could go either way"]
    )
    yield Table.of("By population, with 90% intervals", table)

    periods = average_table(fit.posterior, fit.records(panel), contrasts, "all", columns.time, 0.9)
    ticks = pd.Series(panel.clock, panel.frame[columns.time].iloc[panel.order].to_numpy())
    periods = periods.iloc[np.argsort(ticks[~ticks.index.duplicated()][periods.index].to_numpy())]
    periods = _labelled(columns.time, periods.dropna())
    if len(periods) > 1:
        yield Table.of(f"By {columns.time}, where both arms are supported", periods)


def _several_averages(subject: Subject, contrasts: list[Contrast]) -> Iterator[Block]:
    """Each arm against its reference, a shift of each dose, and each dose's curve."""
    fit, panel, kind = subject.fit, subject.sample, subject.fit.encoding.treatment
    others = " Other treatments stay as observed." * (len(kind.columns) > 1)
    yield Text(
        f"Each line is the mean change in {panel.columns.outcome} within the same period, over the "
        f"rows that support it.{others} Each is {_method(subject)}"
    )
    table = average_table(fit.posterior, fit.records(panel), contrasts, "all", None, 0.9)
    table.index = pd.Index(map(str, contrasts))
    yield Table.of("With 90% intervals", _labelled("contrast", table))
    for label, reason in table.attrs["reasons"].items():
        yield Text(f"There is no average for {label}: {reason}.", "unavailable")
    yield from _ratios(subject)
    for name in (kind.names[i] for i in kind.doses):
        curve = partial(plots.dose_response, fit, panel, treatment=name)
        yield Picture.of(f"The response to {name}", lambda ax: curve(ax=ax))  # noqa: B023


def _ratios(subject: Subject) -> Iterator[Block]:
    """The averages as ratios too, if the outcome is 0/1 or a count."""
    fit, contrasts = subject.fit, subject.contrasts
    if fit.encoding.outcome.link.discrete:
        records = fit.records(subject.sample)
        with suppress(PanelError):  # One side may have no event.
            table = average_table(fit.posterior, records, contrasts, "all", None, 0.9, "ratio")
            table.index = pd.Index(map(str, contrasts))
            yield Table.of("As ratios, with 90% intervals", _labelled("contrast", table.dropna()))


def hidden_confounding(subject: Subject) -> Iterator[Block]:
    """What lasting traits were found to do, and how strong anything else would have to be."""
    yield Text(subject.diagnosis["confounding"].text)
    for contrast in subject.contrasts[:PLOTTED_CONTRASTS]:
        found = subject.fit.sensitivity(subject.sample, **contrast.asked)
        yield Text(found.sentence)
        caption = "Beyond the thick line, such a confounder could account for the whole effect."
        yield Picture.of(caption, lambda ax: plots.sensitivity(found, ax=ax))  # noqa: B023


def individual_effects(subject: Subject) -> Iterator[Block]:
    """The effects of the first few contrasts."""
    contrasts, heterogeneity = subject.contrasts, subject.diagnosis["heterogeneity"]
    yield Text(f"These effects look back, using each unit's whole record. {heterogeneity.text}")
    for contrast in contrasts[:PLOTTED_CONTRASTS]:
        if not subject.obvious:
            yield Text(str(contrast), "headline")
        yield from _effects_of(subject, contrast.asked)
    if (left := len(contrasts) - PLOTTED_CONTRASTS) > 0:
        yield Text(f"The other {left} contrasts are not plotted.")


def _effects_of(subject: Subject, asked: dict[str, Any]) -> Iterator[Block]:
    """The spread of effects between units, the units at both ends, and one of them over time."""
    fit, panel, columns = subject.fit, subject.panel, subject.panel.columns
    sample = Sample.of(fit, panel)
    values, supported = sample.values(fit.ite(sample.panel, seed=subject.seed, **asked))
    if not supported.any():
        raise PanelError(
            "No row is supported: the training data hold no similar rows in both arms, so "
            "individual effects would be guesses."
        )
    yield Picture.of(
        "Units ranked by their mean effect",
        lambda ax: plots.ranked_effects(fit, panel, ax=ax, **asked),
    )

    means, has_any = sample.unit_means(values, supported)
    lower, upper = np.quantile(means, [0.05, 0.95], axis=1)
    table = {"mean": means.mean(1), "lower": lower, "upper": upper}
    ranked = pd.DataFrame(table, sample.panel.units.rename(None))[has_any]
    ranked = ranked.sort_values("mean", ascending=False)
    if subject.diagnosis["heterogeneity"].level == "ok":  # Otherwise its ends may be only noise.
        ends = ranked.drop(ranked.index[EXTREMES:-EXTREMES])
        caption = sample.title("The highest and lowest mean effects, with 90% intervals")
        yield Table.of(caption, _labelled(columns.unit, ends))

    middle, sides = ranked.index[len(ranked) // 2], [asked["versus"], asked["treatment"]]

    def one_unit(axes: list[Axes]) -> None:
        plots.unit_effect(fit, sample.panel, middle, ax=axes[0], **asked)
        plots.potential_outcomes(fit, sample.panel, middle, treatments=sides, ax=axes[1])

    yield Picture.of("The unit in the middle of the ranking", one_unit, (1, 2))

    if names := _most_related(sample, values.mean(1), supported):

        def by_covariate(axes: Axes | np.ndarray) -> None:
            for ax, name in zip(np.ravel(axes), names, strict=True):  # type: ignore[arg-type]
                plots.effect_by_covariate(fit, panel, name, ax=ax, **asked)

        caption = "The covariates most related to the estimated effects. This shows who responds, "
        yield Picture.of(
            f"{caption}not what changing them would do.", by_covariate, (1, len(names))
        )


def predictive_checks(subject: Subject) -> Iterator[Block]:
    """Whether the model reproduces the outcomes."""
    yield Text(subject.diagnosis["calibration"].text)
    yield Picture.of(
        "If the likelihood suits the outcome, most dots lie within the band.",
        lambda ax: plots.predictive_check(subject.fit, subject.panel, ax=ax),
    )


def comparison(subject: Subject) -> Iterator[Block]:
    """Held-out prediction against a mixed model with the same likelihood and folds."""
    fit, panel = subject.fit, subject.sample
    if isinstance(fit.estimator, MixedEffects):
        yield Text("This fit is itself the mixed model, so there is nothing to compare it with.")
        yield Table.of(
            "Its coefficients, with 90% intervals", _labelled("term", fit.coefficients())
        )
        return
    like = fit.estimator
    rival = MixedEffects(like.likelihood, fit.model.members, confounding=like.confounding)
    mixed = rival.fit(panel, seed=subject.seed)
    if mixed.run.stopped == "interrupted":
        raise KeyboardInterrupt
    table = compare({"CDVAE": fit, "mixed model": mixed}, panel)
    (best, other), behind = table.index, table.iloc[1]
    gap = (
        f"by {number(abs(behind['difference']))} (standard error {number(behind['difference_se'])})"
    )
    if abs(behind["difference"]) > 2 * behind["difference_se"]:
        yield Text(f"The {best} predicts held-out units better than the {other}, {gap}.")
    else:
        yield Text(f"Neither clearly predicts held-out units better. The {best} leads {gap}.")
    if panel is not subject.panel:
        yield Text("The mixed model was fitted to the sample only, which counts against it.")
    yield Table.of(
        "Expected log predictive density (elpd), one step ahead; higher is better",
        _labelled("model", table.rename(columns={"difference_se": "se of difference"})),
    )
    name, asked = subject.contrasts[0], subject.contrasts[0].asked
    averages = pd.concat([each.average_effect(panel, **asked) for each in (fit, mixed)])
    averages.insert(0, "model", ["CDVAE", "mixed model"])
    yield Table.of(f"The average effect of {name} under each, with 90% intervals", averages)


def diagnosis(subject: Subject) -> Iterator[Block]:
    """Every finding, with its plots and the course of training."""
    fit, found = subject.fit, subject.diagnosis
    yield Findings(found.findings)
    yield Picture.of("The checks", lambda axes: plots.diagnosis(found, axes=axes), (2, 2))
    yield Picture.of(
        "What the fit infers about units", lambda ax: plots.latent_space(fit, subject.panel, ax=ax)
    )
    yield Picture.of("Training", lambda axes: plots.training(fit, axes=axes), (1, 3))


def data_as_read(subject: Subject) -> Iterator[Block]:
    """Each column's role and reading, the reader's notes, and the first rows."""
    panel, columns = subject.panel, subject.panel.columns
    for note in panel.notes:
        yield Text(note)
    periods = " to ".join(f"{n:,}" for n in sorted({panel.lengths.min(), panel.lengths.max()}))
    treatments = zip(panel.labels.items(), panel.by_column.T, strict=True)
    roles = [
        (columns.unit, "unit", f"{panel.n_units:,} ids", 0),
        (columns.time, "time", f"{panel.time_kind}, {periods} periods per unit", 0),
        *((name, "treatment", *_arms(values, labels)) for (name, labels), values in treatments),
        (columns.outcome, "event" if columns.event else "outcome", *_reading(panel.outcome)),
    ]
    if columns.ends is not None:
        roles.append((columns.ends, "end", f"ends {panel.ended.sum():,} records", 0))
    if columns.cluster is not None:
        roles.append((columns.cluster, "cluster", f"{panel.clusters.max() + 1:,} ids", 0))
    if panel.exposure is not None:
        roles.append((str(columns.exposure), "exposure", *_reading(panel.exposure)))
    for name, values in panel.covariates.items():
        roles.append((name, columns.design.get(name, "covariate"), *_reading(values)))
    yield Table.of("Columns", pd.DataFrame(roles, columns=["column", "role", "read as", "blanks"]))

    names = list(columns.names[:PREVIEW_COLUMNS])
    cut = f", in {len(names)} of the columns in use" * (len(names) < len(columns.names))
    yield Table.of(f"The first rows{cut}", panel.frame.head(PREVIEW_ROWS)[names].apply(as_typed))


def _arms(values: np.ndarray, labels: tuple[str, ...]) -> tuple[str, int]:
    """What a treatment turned out to hold, and its number of blanks."""
    text, blanks = _reading(values)
    if not labels:
        return f"a dose: {text}", blanks
    rows, role = (
        [np.sum(values == arm) for arm in range(len(labels))],
        " (treated)" * (len(labels) == 2),
    )
    others = [f"{label}{role} in {n:,} rows" for label, n in zip(labels[1:], rows[1:], strict=True)]
    return ", ".join(
        [*others, f"{labels[0]}{'' if role else ' (the reference)'} in {rows[0]:,}"]
    ), blanks


def _reading(values: np.ndarray | pd.Categorical) -> tuple[str, int]:
    """What a column turned out to hold, and its number of blanks."""
    blanks = int(pd.isna(values).sum())
    if blanks == len(values):
        return "all blank", blanks
    if isinstance(values, pd.Categorical):
        levels = values.categories
        return f"{len(levels):,} categories: {', '.join(map(str, levels))}", blanks
    return f"numbers from {np.nanmin(values):g} to {np.nanmax(values):g}", blanks


def _labelled(name: str, table: pd.DataFrame) -> pd.DataFrame:
    """The table with its index as a first column of text."""
    table = table.copy()
    table.insert(0, name, as_typed(table.index.to_series()).to_numpy(), allow_duplicates=True)
    return table


def _most_related(sample: Sample, effects: np.ndarray, supported: np.ndarray) -> list[str]:
    """The covariates whose levels, or deciles, explain most of the variance of the effects."""
    effect, explained = pd.Series(effects[supported]), {}
    for name, values in sample.panel.covariates.items():
        groups = pd.Series(values[supported])
        if not isinstance(values, pd.Categorical):
            groups = np.floor(10 * groups.rank(pct=True))
        if groups.nunique() > 1:
            explained[name] = effect.groupby(groups, observed=True).transform("mean").var()
    return sorted(explained, key=explained.__getitem__, reverse=True)[:PLOTTED_COVARIATES]


SECTIONS: dict[str, Callable[[Subject], Iterator[Block]]] = {
    "The data as read": data_as_read,
    "Average effect": average_effect,
    "Whole strategies": whole_strategies,
    "Hidden confounding": hidden_confounding,
    "Individual effects": individual_effects,
    "Predictive checks": predictive_checks,
    "Comparison with the mixed model": comparison,
    "Diagnosis": diagnosis,
}
