"""Cross-fitted average effects and dose-response curves, as tables."""

import math
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
import pandas as pd
import torch
from scipy.special import stdtrit
from torch import Tensor

from cdvae_pyro.arguments import check_choice
from cdvae_pyro.errors import PanelError, SettingError
from cdvae_pyro.panel.columns import listed
from cdvae_pyro.panel.panel import Panel
from cdvae_pyro.queries.dose_scores import DoseScores, Moments
from cdvae_pyro.queries.groups import grouped
from cdvae_pyro.queries.held_out import HeldOut
from cdvae_pyro.queries.posterior import Posterior
from cdvae_pyro.queries.scores import Average, Scale, Scores, Target, Terms
from cdvae_pyro.terms import Records
from cdvae_pyro.terms.contrasts import Contrast, Setting, as_array, read_setting
from cdvae_pyro.terms.treatment import Treatment

COLUMNS = ["estimate", "se", "lower", "upper", "rows"]
Sides = tuple[Setting, ...]


def moves_a_dose(kind: Treatment, sides: Sides) -> bool:
    """Whether any side sets or shifts a dose."""
    return any(side.changed[i] for side in sides for i in kind.doses)


class Gathering:
    """The scores of some contrasts, collected from one held-out part of a panel at a time.

    With ``everyone``, a dose's weights are for an average over unsupported rows too. With
    ``apart``, each of its sides has weights of its own, as a ratio needs.
    """

    def __init__(
        self, kind: Treatment, asked: Sequence[Sides], everyone: bool = False, apart: bool = False
    ) -> None:
        self._asked, self._everyone, self._apart = asked, everyone, apart
        self._dosed = [moves_a_dose(kind, sides) for sides in asked]
        self._rows, self._found = list[Tensor](), [list[list[Tensor]]() for _ in asked]

    @torch.no_grad()
    def add(self, part: HeldOut) -> HeldOut:
        """Score a part's complete rows in which treatment was available, and hand it on."""
        judge = part.judge
        complete = part.batch.observed & judge.available
        moments = Moments(part) if any(self._dosed) else None
        self._rows.append(part.rows[complete])
        shared = part.batch.outcome, part.selection()
        for sides, dose, own in zip(self._asked, self._dosed, self._found, strict=True):
            columns = (
                self._of_dose(part, sides, moments)
                if dose and moments
                else Scores.columns(part, sides)
            )
            supported = judge.all(sides, part.batch.treatment)
            own.append([x[complete] for x in (supported, *shared, *columns)])
        return part

    def _of_dose(self, part: HeldOut, sides: Sides, moments: Moments) -> list[Tensor]:
        among = None if self._everyone else part.judge.all(sides, moments.nodes)
        if not self._apart:
            return DoseScores.columns(part, sides, moments, among)
        each = (DoseScores.columns(part, (side,), moments, among) for side in sides)
        return [torch.stack(own, -1) for own in zip(*each, strict=True)]

    def scores(self, records: Records) -> tuple[np.ndarray, list[Scores | DoseScores]]:
        """The sorted positions of those rows, and their scores for each contrast."""
        positions = torch.cat(self._rows).numpy()
        unit = records.panel.clusters[records.panel.unit_of_row[positions]]
        joined = ([torch.cat(x).numpy() for x in zip(*own, strict=True)] for own in self._found)
        kinds = (DoseScores if dose else Scores for dose in self._dosed)
        return positions, [own(unit, *columns) for own, columns in zip(kinds, joined, strict=True)]


def gather(
    posterior: Posterior,
    records: Records,
    asked: Sequence[Sides],
    units: np.ndarray | None = None,
    **options: bool,
) -> tuple[np.ndarray, list[Scores | DoseScores]]:
    """:meth:`Gathering.scores` for all units or those given: out of fold, and given the past."""
    gathering = Gathering(records.encoding.treatment, asked, **options)
    for part in posterior.held_out(records, units):
        gathering.add(part)
    return gathering.scores(records)


def check_target(kind: Treatment, contrast: Contrast, target: Target) -> None:
    """Refuse a target that is unknown, or that this contrast does not have."""
    check_choice("target", target, get_args(Target))
    one, other = contrast.sides
    if target != "all" and (
        moves_a_dose(kind, (one, other)) or not torch.equal(one.keep, other.keep)
    ):
        raise SettingError(
            f"target={target!r} needs two arms to compare. For a dose, or against the observed "
            "treatment, use target='all', with by= for a part of the rows."
        )


def check_scale(scale: Scale, target: Target, panel: Panel, risk: bool = False) -> None:
    """Refuse a scale that is unknown, or that this outcome lacks unless it is a ``risk``."""
    check_choice("scale", scale, get_args(Scale))
    if scale == "ratio" and target == "overlap":
        raise SettingError("scale='ratio' needs target='all' or 'treated'.")
    if scale == "ratio" and not risk and (negative := panel.outcome < 0).any():
        raise SettingError(
            f"scale='ratio' needs an outcome that is never negative, but {panel.columns.outcome!r} "
            f"is in {panel.where(int(negative.argmax()))}."
        )


def average_table(
    posterior: Posterior,
    records: Records,
    contrasts: list[Contrast],
    target: Target,
    by: str | None,
    prob: float,
    scale: Scale = "difference",
) -> pd.DataFrame:
    """A row for each contrast and group, over its supported complete rows."""
    panel, kind = records.panel, records.encoding.treatment
    for contrast in contrasts:
        check_target(kind, contrast, target)
    check_scale(scale, target, panel)
    asked, outcome = [contrast.sides for contrast in contrasts], records.encoding.outcome
    rows, scores = gather(posterior, records, asked, apart=scale == "ratio")
    index, groups = pd.Index([target], name="target"), [np.arange(len(rows))]
    if by is not None:
        index, groups = grouped(panel.frame, by, panel.order[rows])
    if len(contrasts) > 1:
        names = pd.Index(list(map(str, contrasts)), name="contrast")
        index = names if by is None else pd.MultiIndex.from_product([names, index])

    lines, reasons, moves = [], {}, {}
    cases = [(c, own, group) for c, own in zip(contrasts, scores, strict=True) for group in groups]
    for label, (contrast, whole, group) in zip(index, cases, strict=True):
        own, found, names = whole.take(group), [math.nan] * 4, contrast.names
        if not kind.event_shape and not kind.doses:  # The labels alone say it all.
            names = tuple(name.removeprefix(f"{kind.names[0]} = ") for name in names)
        if reason := own.obstacle(names):
            reasons[label] = reason.replace("unit", "cluster", 2 * bool(panel.columns.cluster))
        elif scale == "difference":
            terms = own.terms(target)
            found = _interval(terms.average(), prob, outcome.scale)
            moves[label] = outcome.scale * terms.adjustment
        else:
            terms = Terms.against(*own.means(target), zero=-outcome.shift / outcome.scale)
            log, se, *limits = _interval(terms.average(), prob, 1.0)
            if math.isnan(se):
                reasons[label] = (
                    "the mean outcome under one side is 0, or would be without one unit"
                )
            else:
                found = [ratio := math.exp(log), ratio * se, *np.exp(limits)]
                moves[label] = -ratio * math.expm1(-terms.adjustment)
        lines.append((*found, own.count(target)))
    if by is None and len(reasons) == len(lines):
        raise PanelError(
            f"No average effect of {panel.columns.title!r}: {reasons[index[0]]}, among "
            f"{scores[0].count('all'):,} supported rows with a treatment and an outcome. "
            "fit.diagnose(panel) shows where overlap is lacking, and plan= compares strategies."
        )
    table = pd.DataFrame(lines, index, COLUMNS)
    table.attrs["unsupported"] = int(np.any([~own.supported for own in scores], 0).sum())
    table.attrs |= {"reasons": reasons, "adjustment": moves, **posterior.attrs}
    return table


def dose_table(
    posterior: Posterior, records: Records, doses: Any, name: str | None, versus: Any, prob: float
) -> pd.DataFrame:
    """A row for each dose, all over the same rows, so that the curve compares like with like."""
    kind, outcome = records.encoding.treatment, records.encoding.outcome
    scales = {kind.names[i]: dose for i, dose in kind.doses.items()}
    if not scales:
        raise SettingError("dose_response needs a fit whose panel has treatment=Dose(column).")
    if (name := next(iter(scales)) if name is None and len(scales) == 1 else name) not in [*scales]:
        raise SettingError(f"Name one of the doses {listed(list(scales))} in treatment=.")
    if doses is None:
        grid = scales[name].at(torch.linspace(-1.6, 1.6, 9)).tolist()
        doses = sorted({float(f"{dose:.3g}") for dose in grid + [0] * scales[name].zero})
    values = np.atleast_1d(as_array(doses))
    if values.ndim != 1 or not 0 < len(values) <= 200:
        raise SettingError("doses must be a list of 1 to 200 numbers.")
    settings = [read_setting(kind, "doses", {name: value}) for value in values.tolist()]
    if any(setting.keep[kind.names.index(name)] for setting in settings):
        raise SettingError("doses must be numbers. For a shift, use average_effect(treatment=...).")
    other = [] if versus is None else [read_setting(kind, "versus", {name: versus})]

    lines = []
    for own in gather(posterior, records, [(s, *other) for s in settings], everyone=True)[1]:
        every = own._replace(supported=np.ones_like(own.supported))
        if reason := every.obstacle(("any dose",)):
            raise PanelError(f"No dose-response curve: {reason}.")
        found = _interval(
            every.terms("all").average(), prob, outcome.scale, outcome.shift * (not other)
        )
        lines.append((*found, len(own.unit), own.supported.mean()))
    table = pd.DataFrame(lines, pd.Index(values.astype(float), name=name), [*COLUMNS, "supported"])
    table.attrs |= posterior.attrs
    means = [] if other else ["estimate", "lower", "upper"]
    return table.assign(**{column: table[column].clip(*outcome.link.bounds) for column in means})


def _interval(average: Average, prob: float, scale: float, shift: float = 0.0) -> list[float]:
    """The first four :data:`COLUMNS`, in the outcome's own units."""
    estimate, se = shift + scale * average.estimate, scale * average.se
    half = se * stdtrit(average.freedom, (1 + prob) / 2)
    return [estimate, se, estimate - half, estimate + half]
