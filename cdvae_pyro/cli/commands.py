"""One function for each subcommand. Each checks its outputs first, and only then imports torch."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cdvae_pyro as cp
from cdvae_pyro.arguments import MOST_DRAWS, MOST_STEPS, check_whole
from cdvae_pyro.cli import messages, treatments
from cdvae_pyro.cli.outputs import check_free, unused, with_folder

if TYPE_CHECKING:
    from cdvae_pyro.report import Report
    from cdvae_pyro.terms.contrasts import Contrast

_ROLES = (
    "unit", "time", "outcome", "covariates", "exposure", "treated", "available", "cluster", "ends",
    "event",
)  # fmt: skip


def demo(options: Namespace) -> None:
    """Score both models on a simulated panel, then fit a real one."""
    folder = options.out or unused("demo-output")
    table, picture = folder / "union_premium.csv", folder / "union_premium.png"
    check_free([table, picture], overwrite=options.overwrite)
    from cdvae_pyro.cli.demo import real_panel, simulated_panel

    simulated_panel(options.seed)
    real_panel(table, picture, options.seed)


def fit(options: Namespace) -> None:
    """Fit a file, and write the fit, the effects, any strategies and the report, in that order."""
    names = "fit.safetensors", "effects.csv", "strategies.csv", "report.html"
    saved, table, steps, page = outputs = [options.out / name for name in names]
    checkpoints = [options.checkpoint] if options.checkpoint else []
    check_free(outputs, [options.file, *checkpoints], overwrite=options.overwrite)
    check_free(checkpoints, [options.file], overwrite=True)
    if options.model == "mixed" and options.latent != "static":
        raise cp.SettingError("--latent drifting needs --model cdvae.")
    _check_counts(options)
    roles = {role: getattr(options, role) for role in _ROLES}
    roles["treatment"] = kinds = treatments.kinds(options.treatments)
    panel = _read(options, roles | {"probability": treatments.chances(options.probability, kinds)})
    asked = treatments.before_fitting(panel, options)

    estimator = (
        cp.MixedEffects(options.likelihood, confounding=options.confounding)
        if options.model == "mixed"
        else cp.CDVAE(options.likelihood, confounding=options.confounding, latent=options.latent)
    )
    checkpoint = options.checkpoint and with_folder(options.checkpoint)
    fitted = estimator.fit(panel, seed=options.seed, device=options.device, checkpoint=checkpoint)
    fitted.save(with_folder(saved), overwrite=options.overwrite)
    if options.overwrite:
        # Should a later step fail, the earlier fit's results must not pass for this one's.
        for earlier in (table, steps, page):
            earlier.unlink(missing_ok=True)
    print(messages.as_options(repr(fitted)), f"Wrote {saved}", sep="\n")
    if fitted.run.stopped == "interrupted":
        raise KeyboardInterrupt(f"The best fit so far is in {saved}; cdvae-pyro effects reads it.")

    _write_effects(fitted, panel, asked, table, options)
    for contrast in asked:
        print(_average(fitted, panel, contrast, named=treatments.need_names(panel, options)))
    report = _report(fitted, panel, options)
    if report.plans or report.horizon or panel.fixed or panel.columns.event:
        _write_strategies(report, steps)
    _write_report(report, page, options)


def effects(options: Namespace) -> None:
    """Write the effects of a saved fit for the rows of a file, or those of whole strategies."""
    check_free([options.out], [options.fit, options.file], overwrite=options.overwrite)
    _check_counts(options)
    fitted = cp.load(options.fit)
    panel = _read(options, asdict(fitted.encoding.columns))
    print(messages.as_options(repr(fitted)))
    if options.plan or options.plan_versus or options.horizon:
        _write_strategies(_report(fitted, panel, options), options.out)
    else:
        asked = treatments.contrasts(fitted.encoding.treatment, options)
        _write_effects(fitted, panel, asked, options.out, options)


def simulate(options: Namespace) -> None:
    """Write a scenario's panel, with each row's true effect if there is only one."""
    check_free([options.out], overwrite=options.overwrite)
    from cdvae_pyro.data.writing import write_table

    given = {name: getattr(options, name) for name in ("units", "periods", "seed")}
    given = {name: value for name, value in given.items() if value is not None}
    simulation: Any
    if scenario := cp.simulate.SCENARIOS.get(options.scenario):
        simulation = scenario(**given)
        frame = simulation.frame.assign(true_effect=simulation.effect)
        family = f" --likelihood {simulation.likelihood}"
    else:  # These have no one true effect.
        simulation = getattr(cp.simulate, options.scenario.title())(**given)
        frame, family = simulation.frame, ""
    write_table(frame, with_folder(options.out))
    columns = simulation.panel.columns
    print(f"Wrote {options.out}: {simulation!r}. To fit it, use")
    print(
        f"  --unit unit --time time {treatments.as_options(columns.kinds)} --outcome "
        f"{columns.outcome} --covariates {','.join(columns.covariates)}{family}"
    )


def _check_counts(options: Namespace) -> None:
    check_whole("--draws", options.draws, 1, MOST_DRAWS)
    if options.horizon is not None:
        check_whole("--horizon", options.horizon, 1, MOST_STEPS)


def _read(options: Namespace, roles: dict[str, Any]) -> cp.Panel:
    reading = {key: getattr(options, key) for key in ("sheet", "dayfirst", "decimal", "encoding")}
    panel = cp.read_panel(options.file, **roles, **reading)
    print(panel, *(f"  {messages.as_options(note)}" for note in panel.notes), sep="\n")
    return panel


def _write_effects(
    fitted: cp.Fit, panel: cp.Panel, asked: list[Contrast], path: Path, options: Namespace
) -> None:
    import pandas as pd

    from cdvae_pyro.data.writing import write_table

    tables, drawing = [], (panel, options.given, options.draws, options.seed)
    for contrast in asked:
        effects = fitted.ite(*drawing, **contrast.asked)
        tables.append(effects.summary())
        if treatments.need_names(panel, options):
            tables[-1].insert(2, "contrast", str(contrast))
    summary = pd.concat(tables)
    write_table(summary, with_folder(path))
    print(f"Wrote {path}: {len(summary):,} rows, of which {summary['supported'].sum():,} supported")


def _average(fitted: cp.Fit, panel: cp.Panel, contrast: Contrast, *, named: bool) -> str:
    try:
        table = fitted.average_effect(panel, **contrast.asked)
        estimate, lower, upper = table.iloc[0][["estimate", "lower", "upper"]]
    except cp.PanelError as error:
        return str(error)
    of = f" of {contrast}" * named + " on the hazard" * bool(panel.columns.event)
    return f"Average effect{of}: {estimate:.4g} (90% interval {lower:.4g} to {upper:.4g})"


def _report(fitted: cp.Fit, panel: cp.Panel, options: Namespace) -> Report:
    from cdvae_pyro.report import Report

    kind = fitted.encoding.treatment
    asked = treatments.sides(kind, options) | {"plans": treatments.plans(kind, options)}
    return Report(fitted, panel, options.file.name, options.seed, horizon=options.horizon, **asked)


def _write_strategies(report: Report, path: Path) -> None:
    import pandas as pd

    from cdvae_pyro.data.writing import write_table
    from cdvae_pyro.queries.strategies.standard import headline

    tables = {" against ".join(names): table for names, table in report.strategies.items()}
    write_table(pd.concat(tables, names=["contrast"]).reset_index(), with_folder(path))
    print(f"Wrote {path}, from {report.sample.n_units:,} units")
    for name, table in tables.items():
        last, warning = headline(table)
        what = f"{'Risk difference' if table.attrs['risk'] else 'Effect'} at step {last.name}"
        interval = f"90% interval {last['lower']:.4g} to {last['upper']:.4g}"
        print(f"{what}, {name}: {last['estimate']:.4g} ({interval}).{warning}")
        print(f"  It is about {table.attrs['about']}.")


def _write_report(report: Report, path: Path, options: Namespace) -> None:
    try:
        report.write(path, overwrite=options.overwrite)
    except Exception as error:
        raise cp.StorageError(
            f"The fit and the effects are written, but the report is not. {messages.explain(error)}"
        ) from error
    # The report checks more rows than the fit did, and may find more.
    printed = {finding.name for finding in report.fit.run.serious}
    for finding in report.serious:
        if finding.name not in printed:
            print(messages.as_options(str(finding)))
    print(f"Wrote {path}")
