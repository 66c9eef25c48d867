"""The linear mixed model by which lasting confounding is judged.

A flexible network can mimic such confounding with ever longer carry-over, so it is no judge of it.
This model takes from the networks only what does not follow earlier treatments, and their working
outcomes. Its random effects are the traits, a trend, and one for the first row. Without the trend,
units that drift apart would seem more persistent than they are, and surprises would make up for it.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from cdvae_pyro.guides.evidence import EvidenceBelief, EvidenceGuide
from cdvae_pyro.inference.ensemble import Ensemble
from cdvae_pyro.inference.gram import gram
from cdvae_pyro.inference.random_effects import Rows, Solution, solve
from cdvae_pyro.models.cdvae import Model
from cdvae_pyro.models.decoder import Arm
from cdvae_pyro.models.lasting import hints, surprises
from cdvae_pyro.models.treatment_law import TreatmentLaw
from cdvae_pyro.terms import CHUNK_ROWS, Batch, Encoding, Records
from cdvae_pyro.terms import terms as t
from cdvae_pyro.terms.inputs import MANY_COLUMNS

#: Carry-over always reaches this far: an effect that passes at once must undo the outcome's lags.
NEAR = 2


class Summary(NamedTuple):
    """What one side's outcomes say of carry-over and the covariates' lags, and then of the weights
    of the covariates' surprises and the treatments'."""

    solution: Solution
    #: For each column of carry-over: how many rows back it is, 0 for the length of the current
    #: course, and −1 for all treatment so far.
    ages: Tensor
    #: For each trait: how many outcomes halve its variance, and its standard deviation.
    memory: Tensor
    spread: Tensor
    noise: float
    #: The sum of squares of each weight's surprises.
    sizes: Tensor
    #: The share of those that a row under another treatment follows, after :data:`NEAR` others.
    changing: float
    #: What treatments further back than that add to the held-out log likelihood of treatments.
    habit: float
    #: The number of the covariates' lags, and the columns of their surprises.
    lags: int
    probes: Tensor


class _Chunk(NamedTuple):
    units: Tensor
    batch: Batch
    law: TreatmentLaw
    habit: float
    #: Each row's treatments against their odds, times its outcome's surprise.
    scores: Tensor
    #: What multiplies each trait.
    contrasts: Tensor
    #: For each side: one over the noise, the columns that are not judged, and the working outcome.
    sides: list[tuple[Tensor, Tensor, Tensor]]


@torch.no_grad()
def summarise(ensemble: Ensemble, records: Records) -> list[Summary]:
    """Fit each side to a sample of units, each as the member that held it out sees it."""
    views = ensemble.views()
    chunks = [
        _chunk(views[member].model, records.batch(units), torch.from_numpy(units))
        for member, units in ensemble.by_fold(records, CHUNK_ROWS, records.sample())
    ]
    probes, sides = _probes(chunks, records.encoding), len(ensemble.model.decoder.sides)
    return [_summary(chunks, side, records, probes) for side in range(sides)]


def _probes(chunks: list[_Chunk], encoding: Encoding) -> Tensor:
    """What is new in each covariate that changes, as :func:`hints` takes it.

    In a later row that is what the past does not foretell, and in a first row all of it.
    """
    inputs, design = encoding.inputs, (*encoding.columns.design, encoding.columns.time)
    moving = [span for c, span in encoding.spans() if c.varies and c.name not in design]
    own = [
        at
        for span in moving
        for i in range(span.start, span.stop)
        for at in inputs.positions(t.Covariates, column=i)
    ]
    past = [i for i in inputs.other_than(t.NormalScores, t.Components) if i not in own]
    own = own if len(own) <= MANY_COLUMNS else inputs.positions(t.Components)
    rows = torch.cat([c.batch.inputs[:, 1:][c.batch.present[:, 1:]] for c in chunks]).clamp(-8, 8)
    products, probes = gram(rows).double(), torch.zeros(len(inputs), 2, 2, len(own))
    later = torch.eye(len(inputs)).double()[:, own]
    probes[:, 1, 1] = later
    later[past] = -torch.linalg.solve(
        products[past][:, past] + torch.eye(len(past)), products[past][:, own]
    )
    probes[:, 0, 0] = later / ((rows @ later.float()).square().mean(0).nan_to_num() + 0.01).sqrt()
    return probes.flatten(2)


def _summary(chunks: list[_Chunk], side: int, records: Records, probes: Tensor) -> Summary:
    kind, lengths = records.encoding.treatment, records.panel.lengths
    reach, mains = max((lengths**2).sum() / lengths.sum() / 2, NEAR + 1), len(kind.mains)
    ages = {i: age for i, age in _ages(records.encoding).items() if age < reach}

    lags = records.encoding.inputs.positions(t.ComponentLags)

    def rows(memory: Tensor | None) -> Rows:
        found = []
        for units, batch, law, *_, contrasts, sides in chunks:
            code = batch.previous_treatment[..., :mains]
            ever = (code + 1).where(code != 0, 0).cumsum(1) / 2
            course = ever - ever.where(code < 0, 0).cummax(1).values
            carried = torch.cat([batch.read(tuple(ages)), course / reach, ever / reach], -1)
            judged = [_products(contrasts, carried), batch.read(lags).clamp(-8, 8)]
            if memory is not None:
                told = surprises(law, batch, memory, "now")[0]
                judged.append(hints(batch, probes, memory[0], "now"))
                judged.append((contrasts[..., None] * told).flatten(-2))
            (weight, columns, outcome), first = sides[side], batch.first[..., None]
            fixed, kept = torch.cat([columns, *judged, outcome[..., None]], -1), weight > 0
            both = (
                fixed,
                torch.cat([contrasts * ~first, batch.trend[..., None] * ~first, first], -1),
            )
            unit = units[:, None].expand_as(kept)[kept]
            found.append((unit, *(x[kept] * weight[kept, None] for x in both)))
        return Rows(*map(torch.cat, zip(*found, strict=True)))

    random, traits = (plain := rows(None)).random.double(), 1 + len(kind.groups)
    information = (random.square().sum(0) + 1e-6) / (random != 0).sum(0).clamp(min=1)
    start = (0.5 / information.sqrt()).diag()
    start[-1, 0] = start[-1, -1]
    start[-2] /= 3
    pilot = solve(plain, 0, start).root
    # A treatment whose log odds follow a trait one for one adds a quarter to its precision.
    memory = (1 / (information * pilot.square().sum(1) + 1 / 4))[:traits].float()
    every = torch.tensor([*ages.values(), *[0] * mains, *[-1] * mains]).repeat(traits)
    judged = len(every) + len(lags) + probes.shape[-1] + 3 * traits * mains
    found = solve(rows(memory), judged, pilot.lerp(start, 0.2))
    steps = (surprises(law, batch, memory, "now")[0] for _, batch, law, *_ in chunks)
    sizes = torch.stack([x.diff(dim=1, prepend=0 * x[:, :1]).square().sum((0, 1)) for x in steps])
    spread = (found.root.square().sum(1)[:traits] * found.noise).sqrt()
    noise = float(found.noise / information[0]) ** 0.5
    # Rows that share a treatment and a shock count as one.
    cells = [(records.rows(c.units.numpy())[0], c.scores, c.batch.observed) for c in chunks]
    alike = records.sharing(*(torch.cat([c[k][c[2]] for c in cells]).numpy() for k in (0, 1)))
    found = found._replace(**{name: getattr(found, name) / alike for name in found._fields[:3]})
    habit = sum(chunk.habit for chunk in chunks) / records.shared_treatment
    design = sizes.sum(0).double() / alike, _changing(chunks), habit
    return Summary(found, every, memory, spread, noise, *design, len(lags), probes)


def _changing(chunks: list[_Chunk]) -> float:
    totals = torch.zeros(2)
    for _, batch, law, *_ in chunks:
        w, seen = law.kind.split(batch.treatment), batch.observed[..., None]
        other = torch.zeros_like(w, dtype=torch.bool)
        for values in (w, -w):
            later = values.where(seen, -torch.inf).flip(1).cummax(1).values.flip(1)
            other[:, : -NEAR - 1] |= later[:, NEAR + 1 :] > values[:, : -NEAR - 1]
        sizes = (law.score(batch.treatment)[0] * seen).square().sum(-1)
        totals += torch.stack([sizes[other.any(-1)].sum(), sizes.sum()])
    return float(totals[0] / totals[1].clamp(min=1e-9))


def _chunk(model: Model, batch: Batch, units: Tensor) -> _Chunk:
    inputs, kind, law = model.encoding.inputs, model.encoding.treatment, model.propensity(batch)
    decoded, mains = model.decode(batch, law=law), len(kind.mains)
    belief = EvidenceGuide(model).belief(batch, decoded.observed, "past")
    centred = decoded.received - torch.tensor(kind.centre)
    contrasts = [torch.ones(batch.shape), *(centred[..., group].sum(-1) for group in kind.groups)]

    # What the networks make of the covariates and the latest outcome alone.
    lag = inputs.positions(t.OutcomeLags, column=0)
    record = t.TreatmentLags, t.RecordSoFar, t.Sizes
    blank = [i for i in inputs.positions(t.OutcomeLags, t.Start, t.Timing, *record) if i not in lag]
    bare = replace(_without(batch, blank), previous_treatment=0 * batch.previous_treatment)
    expected = (bare_law := model.propensity(bare)).basis_mean[0, ..., :mains]
    shared = [
        *_bends(batch, sorted(lag + inputs.positions(t.Zeros, column=0))),
        batch.read(inputs.other_than(*record, t.ComponentLags)).clamp(-8, 8),
        (batch.inputs[..., lag, None] - torch.tensor([-1.0, 0, 1])).abs().flatten(-2),
        one_hot(batch.period, model.encoding.calendar.periods + 1),
        centred,
        expected,
        expected * batch.first[..., None],
    ]
    modifiers = [batch.read(sorted(lag + inputs.positions(t.Trend))), expected]
    sides, known = [], model.likelihood.link.offset(batch.extra)
    for k, (side, own) in enumerate(
        zip(decoded.sides, model.decode(bare, law=bare_law).sides, strict=True)
    ):
        precision, outcome = _working(model, batch, side.observed, belief, k)
        baseline, *effects = (part[0, ..., :1] for part in own.parts[: 1 + mains])
        products = _products(torch.stack(contrasts[1:], -1), torch.cat([*modifiers, *effects], -1))
        columns = torch.cat([*shared, baseline - known[..., None], products], -1)
        # The networks may take part of u for a first row's noise, which its own effect adds back.
        first, later = (
            precision[(precision > 0) & rows].mean() for rows in (batch.first, ~batch.first)
        )
        precision = precision * (later / first).nan_to_num(1).clamp(min=1) ** batch.first
        sides.append((precision.sqrt(), columns, outcome - known))
    far = [i for i, age in _ages(model.encoding).items() if age > NEAR]
    far += [i for k in range(len(kind.coded)) for i in inputs.positions(t.RecordSoFar, column=k)]
    both = (x.log_prob(batch.treatment)[0] for x in (law, model.propensity(_without(batch, far))))
    habit = float(torch.sub(*both)[batch.assigned].sum())
    surprise = sides[0][0] ** 2 * (sides[0][2] + known - decoded.observed.eta(belief.mean())[0])
    scores = law.score(batch.treatment)[0] * surprise[..., None]
    return _Chunk(units, batch, law, habit, scores, torch.stack(contrasts, -1), sides)


def _bends(batch: Batch, latest: list[int]) -> list[Tensor]:
    """Squares of a unit's first outcome and of its mean so far, from these inputs.

    Unless traits are normal, what the past says of them is not linear, and treatments that follow
    them would take up the difference.
    """
    outcomes = batch.read(latest).clamp(-3, 3) * ~batch.first[..., None]
    counts = (~batch.first).cumsum(1).clamp(min=1)[..., None]
    start, mean = (outcomes * (counts == 1)).cumsum(1), outcomes.cumsum(1) / counts
    return [start**2, mean**2, mean**2 / counts]


def _ages(encoding: Encoding) -> dict[int, int]:
    """How many rows back each earlier treatment among the inputs is, by its position."""
    inputs, codes = encoding.inputs, len(encoding.treatment.coded)
    return {i: 1 + inputs.sources[i][1] // codes for i in inputs.positions(t.TreatmentLags)}


def _without(batch: Batch, inputs: list[int]) -> Batch:
    return replace(batch, inputs=batch.inputs.index_fill(-1, torch.tensor(inputs).long(), 0))


def _working(
    model: Model, batch: Batch, arm: Arm, belief: EvidenceBelief, side: int
) -> tuple[Tensor, Tensor]:
    """Each row's precision, and its outcome on the scale of η, within four errors of its guess."""
    own = slice(side, None, len(model.decoder.sides))
    precision, shift, spread = (
        x[:, own, 0] for x in (belief.precision, belief.shift, belief.filter.spread)
    )
    guess = (arm.loadings * belief.mean()).sum(-1)[0]
    slope, centre = shift - precision * guess, arm.offset[0] + guess
    if not model.likelihood.link.compression:
        # Under heavy tails a message's precision follows its outcome, which would bias a line.
        precision = (-2 * arm.predictors.get("log_scale", 0 * arm.offset)[0]).exp() * batch.observed
        slope = precision * (batch.outcome - centre)
    largest = 4 * (precision * (1 + precision * spread)).sqrt()
    return precision, centre + slope.clamp(-largest, largest) / precision.clamp(min=1e-12)


def _products(left: Tensor, right: Tensor) -> Tensor:
    return (left[..., None] * right[..., None, :]).flatten(-2)
