"""What the weights of a strategy balance in each row, from the member that never saw it."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from cdvae_pyro.guides.standing import standing
from cdvae_pyro.models.lasting import moved
from cdvae_pyro.queries.held_out import HeldOut
from cdvae_pyro.queries.posterior import Posterior
from cdvae_pyro.queries.regimen import Rule, follow
from cdvae_pyro.queries.strategies.steps import Steps
from cdvae_pyro.terms import Encoding, Records
from cdvae_pyro.terms import terms as t
from cdvae_pyro.terms.contrasts import Setting
from cdvae_pyro.terms.covariates import carry_forward
from cdvae_pyro.terms.inputs import MANY_COLUMNS

#: How many earlier treatments are balanced one by one. The share of all of them is too.
RECENT = 4


class Side(NamedTuple):
    """The rows under one plan."""

    #: The columns of :attr:`Features.acting`, under its treatments.
    acting: np.ndarray
    #: 0 where a row has another arm than the plan's, and elsewhere one over the chance of it.
    #: A dose has no chance, and is left to the balancing.
    ratio: np.ndarray
    supported: np.ndarray


@dataclass(frozen=True)
class Features:
    """Columns of about unit size for each sorted row, and what its news and its traits are."""

    #: Those that the treatment moves. The first ``exact``, 1 and its mains, are balanced exactly.
    acting: np.ndarray
    exact: int
    #: Those known before the treatment, and those that the outcome adds.
    before: np.ndarray
    after: np.ndarray
    sides: list[Side]
    #: The traits after the row and then each response times its treatment; and their covariance
    #: with the traits.
    traits: np.ndarray  # (row, column)
    covariance: np.ndarray  # (row, trait, column)
    #: What treatments have added to the traits, ``(row, 2, ...)``: before the row's own and after.
    news: np.ndarray

    @classmethod
    @torch.no_grad()
    def of(
        cls, posterior: Posterior, records: Records, steps: Steps, plans: list[Setting | Rule]
    ) -> Self:
        """Measure the rows up to the last that is some unit's step."""
        panel, kind, arrays = records.panel, records.encoding.treatment, dict[str, np.ndarray]()
        longest = int((steps.rows.max(1) - panel.starts[:-1]).max()) + 1
        natural = steps.treatment.where(~steps.treatment.isnan(), kind.typical)
        outcomes = records.outcome[~records.outcome.isnan()]
        units = outcomes.mean().nan_to_num(), outcomes.std().nan_to_num(1).clamp(min=1e-3)
        settings = [by_row(plan, records, steps) for plan in plans]
        for part in posterior.held_out(records, None, longest):
            own = [Setting(*(x[part.rows] for x in setting)) for setting in settings]
            rows = part.rows[part.batch.present].numpy()
            for name, values in _measure(part, natural[part.rows], own, units).items():
                if name not in arrays:
                    arrays[name] = np.zeros((len(panel), *values.shape[2:]), np.float32)
                arrays[name][rows] = values[part.batch.present].numpy()
        exact = 1 + len(kind.mains)
        acting, *planned = np.moveaxis(arrays.pop("acting"), -1, 0)
        sides = map(Side, planned, arrays.pop("ratio").T, arrays.pop("supported").T, strict=True)
        return cls(acting, exact, sides=list(sides), **arrays)

    def at(self, rows: np.ndarray, side: Side | None = None, after: bool = False) -> np.ndarray:
        """Some rows' columns: as observed or under a plan, and before their outcome or after."""
        blocks = [(side or self).acting, self.before, *[self.after] * after]
        return np.concatenate([block[rows] for block in blocks], 1, dtype=np.float64)


def by_row(plan: Setting | Rule, records: Records, steps: Steps) -> Setting:
    """What a plan sets in each sorted row. A rule sees the row's real history."""
    panel, kind = records.panel, records.encoding.treatment
    treatment = kind.split(steps.treatment)
    found = Setting(torch.ones_like(treatment), torch.zeros_like(treatment))
    latest, first = torch.tensor(carry_forward(panel.outcome, panel)), panel.starts[:-1]
    previous = treatment.roll(1, 0), latest.roll(1)
    for values in previous:
        values[first] = torch.nan
    for step, rows in enumerate(steps.rows.T):
        units = np.flatnonzero((rows >= 0) & ((rows != steps.rows[:, step - 1]) | (step == 0)))
        if not len(rows := rows[units]):
            continue
        if isinstance(plan, Setting):
            own = Setting(*(values[units, step] for values in plan))
        else:
            coins = np.random.default_rng(step).random((treatment.shape[1], len(rows)))
            seen = records.covariates[rows], previous[0][rows], previous[1][rows]
            own = follow(plan, records.encoding, panel.units.take(units), step + 1, seen, coins)
        found.keep[rows], found.add[rows] = own
    return found


def _measure(
    part: HeldOut, natural: Tensor, settings: list[Setting], units: tuple[Tensor, Tensor]
) -> dict[str, Tensor]:
    """``units`` are the mean and the standard deviation of the outcomes."""
    batch, model, law = part.batch, part.member.model, part.propensity
    encoding, kind, decoded = model.encoding, law.kind, part.decoded
    traits = standing(part.member.guide, batch)
    earlier, mains = pad(traits.mean[:, :-1], (0, 0, 1, 0)), len(kind.mains)
    news = batch.inputs.new_zeros(*batch.shape, 2, len(decoded.sides), 1 + len(kind.groups), 1)
    if model.lasting is not None:
        past, now = (model.lasting.traits(law, batch, heard) for heard in ("past", "now"))
        # A column must not tell the treatment that was received from the one that it is asked of.
        decoded, news = moved(decoded, kind, past, None), torch.stack([past[0], now[0]], 2)
    modifiers = torch.cat([earlier, batch.previous_treatment[..., :mains]], -1)

    def acting(value: Tensor) -> Tensor:
        basis, expected = kind.basis(value), part.expected(decoded.arm(value))[0, ..., None]
        expected = (expected - units[0]) / units[1]
        products = (_given(basis, encoding)[..., None] * modifiers[..., None, :]).flatten(-2)
        return torch.cat([torch.ones_like(expected), basis, products, expected], -1)

    values = [encoding.permitted(s.of(kind, natural), batch.covariates) for s in settings]
    pairs = list(zip(values, (setting.changed for setting in settings), strict=True))
    columns = torch.stack([acting(value) for value in (natural, *values)], -1)
    surprise = (batch.outcome - units[0]) / units[1] - columns[..., -1, 0]
    surprise = (surprise * batch.recorded)[..., None]
    given = _given(kind.basis(natural), encoding)
    each = torch.eye(1 + len(kind.groups)).expand(*batch.shape, -1, -1)
    each = torch.cat([each, each[..., 1:] * given[..., None, :]], -1)
    return {
        "acting": columns,
        "before": torch.cat(
            [batch.read(_read(encoding)), law.basis_mean[0, ..., :mains], earlier], -1
        ),
        "after": torch.cat([surprise, surprise * given, ~batch.recorded[..., None]], -1),
        "ratio": torch.stack([_ratio(part, natural, *pair) for pair in pairs], -1),
        "supported": torch.stack([part.judge(*pair) for pair in pairs], -1),
        "traits": (traits.mean[..., None] * each).sum(-2),
        "covariance": traits.covariance @ each,
        "news": news,
    }


def _given(basis: Tensor, encoding: Encoding) -> Tensor:
    """How much there is of each treatment that has a response."""
    return torch.stack([basis[..., group].sum(-1) for group in encoding.treatment.groups], -1)


def _read(encoding: Encoding) -> list[int]:
    at, codes = encoding.inputs.positions, len(encoding.treatment.coded)
    covariates = at(t.Covariates, t.NormalScores)
    covariates = covariates if len(covariates) <= MANY_COLUMNS else at(t.Components)
    past = at(t.TreatmentLags)[: RECENT * codes] + at(t.OutcomeLags, t.RecordSoFar, t.Trend)
    return sorted(covariates + past)


def _ratio(part: HeldOut, natural: Tensor, value: Tensor, changed: Tensor) -> Tensor:
    kind, found = part.propensity.kind, torch.ones(part.batch.shape)
    changed = changed.index_fill(-1, torch.tensor(list(kind.doses), dtype=torch.long), False)
    for free in changed.flatten(0, 1).unique(dim=0):
        if free.any():
            had = (kind.split(value == natural) | ~free).all(-1)
            chance = part.propensity.given_the_rest(natural, free)[0].clamp(min=1e-6)
            found = found.where((changed != free).any(-1), had / chance)
    return found
