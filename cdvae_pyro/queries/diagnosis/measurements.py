"""The held-out quantities that a diagnosis is made from."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from cdvae_pyro.inference.ensemble import Ensemble
from cdvae_pyro.inference.sharing import decorrelated
from cdvae_pyro.queries.drawn import Drawn
from cdvae_pyro.queries.held_out import HeldOut
from cdvae_pyro.seeding import seeded
from cdvae_pyro.terms import Covariates, Encoding, OutcomeLags, Records
from cdvae_pyro.terms.contrasts import standard_contrasts
from cdvae_pyro.terms.terms import TreatmentLags

#: Simulated outcomes among which each real one is ranked.
RANK_DRAWS = 39
#: How many rows apart two surprises may be and still count toward the test for drift.
DRIFT_LAGS = 4


@dataclass(frozen=True)
class Measurements:
    """Arrays for each complete row, and scores for each unit that have mean 0 under the model.

    Where there are clusters, each stands in place of its units.
    """

    #: For each standard contrast: whether the row is in that arm, or above its dose's first guess;
    #: the chance of that; and whether the contrast is supported.
    treatment: np.ndarray  # (row, contrast)
    propensity: np.ndarray
    supported: np.ndarray
    #: The rows on which arms are compared. A shift's support follows the dose that was received,
    #: so to select by it would itself unbalance them.
    compared: np.ndarray
    available: np.ndarray  # (row,)
    pit: np.ndarray
    log_density: np.ndarray
    #: The inputs whose balance is checked.
    balanced: np.ndarray  # (row, input)
    #: For each row, the variance across u of its most varied effect on the scale of η.
    unit_spread: np.ndarray
    #: Σ_t (w_t − e_t) times what later rows teach about the baseline, and about the effect.
    confounding: np.ndarray  # (unit, contrast, 2)
    #: Σ_t (w_t − e_t) times the surprise of the latest outcome that is no lag, and their squares.
    placebo: np.ndarray  # (unit, contrast, 3)
    #: Σ_t of the effect that the past predicts for this unit, times the surprise if it is ignored.
    heterogeneity: np.ndarray
    #: Σ of products of nearby surprises that bear on the same direction of u.
    drift: np.ndarray
    activity: np.ndarray  # (latent,)
    #: How many rows count as one, for their treatments and for their outcomes' ranks.
    sharing: tuple[float, float]

    @classmethod
    @torch.no_grad()
    def take(cls, records: Records, parts: Iterable[HeldOut], seed: int) -> Self:
        """Measure some held-out units."""
        encoding = records.encoding
        balanced, kind = list(balanced_inputs(encoding)), encoding.treatment
        contrasts, mains = standard_contrasts(kind), len(kind.mains)
        doses = torch.tensor([arm < 0 for _, arm in kind.mains])
        found: dict[str, list[Tensor]] = defaultdict(list)
        means: dict[Ensemble, list[Tensor]] = defaultdict(list)
        for index, part in enumerate(parts):
            batch, decoded, judge = part.batch, part.decoded, part.judge
            supported = torch.stack([judge.all(c.sides, batch.treatment) for c in contrasts], -1)
            whole = part.member.guide.belief(batch, decoded.observed, "all").mean()
            steps = pad(torch.eye(len(kind.terms))[:mains], (0, 0, 1, 0))
            off, *on = (part.loadings(decoded.arm_at(basis)) for basis in steps)
            effects = torch.stack([each - off for each in on], -2)
            prior_mean, prior_variance = part.member.model.prior.components().moments()
            pit = _rank(part, seed, index)
            by_row = {
                **_splits(part),
                "supported": supported,
                "compared": (supported | doses) & judge.available[..., None],
                "available": judge.available,
                "pit": pit,
                "rows": part.rows,
                "log_density": part.log_density()[0],
                "balanced": batch.inputs[..., balanced],
                "unit_spread": (effects**2 * prior_variance[..., None, :]).sum(-1).amax(-1)[0],
            }
            for name, values in by_row.items():
                found[name].append(values[batch.observed])

            counted = batch.observed[..., None] & by_row["compared"]
            contrast = (decoded.received - part.propensity.basis_mean)[..., :mains] * counted
            # Later rows only tell when an event comes, which is the treatment's effect too.
            learned = (whole - part.latent[0])[..., None, :] * (not encoding.columns.event)
            lessons = [contrast * (b * learned).sum(-1) for b in (off[..., None, :], effects)]
            found["confounding"].append(torch.stack(lessons, -1).sum(2)[0])
            found["placebo"].append(_placebo(part, pit, contrast[0]))
            known = (part.latent[0] - prior_mean)[..., None, :]
            own = (contrast * (effects * known).sum(-1)).sum(-1)
            found["personal"].append(
                torch.stack([_surprise(part, -own), own], -1)[0, batch.observed]
            )
            found["cluster"].append(torch.from_numpy(records.panel.clusters[part.units]))
            found["drift"].append(_echoes(part, pit))
            means[part.member].append(((whole - prior_mean) / prior_variance.sqrt())[0, :, 0])

        activity = [
            torch.linalg.eigvalsh(u.T @ u / len(u)).flip(0) for u in map(torch.cat, means.values())
        ]
        rows, personal = (torch.cat(found.pop(name)) for name in ("rows", "personal"))
        errors, own = decorrelated(records.cells[rows], personal[:, 0], personal[:, 1:])
        owners = records.panel.clusters[records.panel.unit_of_row[rows.numpy()]]
        arrays = {name: torch.cat(values).numpy() for name, values in found.items()}
        cluster = arrays.pop("cluster")
        for name in ("confounding", "placebo", "drift"):
            sums = np.zeros((cluster.max() + 1, *arrays[name].shape[1:]))
            np.add.at(sums, cluster, arrays[name])
            arrays[name] = sums
        arrays["heterogeneity"] = np.bincount(owners, (errors * own[:, 0]).numpy())
        sharing = records.shared_treatment, records.sharing(rows.numpy(), arrays["pit"] - 0.5)
        return cls(**arrays, activity=torch.stack(activity).mean(0).numpy(), sharing=sharing)


def balanced_inputs(encoding: Encoding) -> dict[int, str]:
    """The covariates, the previous treatment and the previous outcome, named, by position."""
    inputs, columns, labels = encoding.inputs, encoding.columns, encoding.labels
    named = {i: labels[inputs.sources[i][1]] for i in inputs.positions(Covariates)}
    for k, factor in enumerate(encoding.treatment.mains):
        name = f"previous {encoding.treatment.name(factor)}"
        named |= dict.fromkeys(inputs.positions(TreatmentLags, column=k), name)
    named |= dict.fromkeys(inputs.positions(OutcomeLags, column=0), f"previous {columns.outcome}")
    return named


def _splits(part: HeldOut) -> dict[str, Tensor]:
    """For each main term, the side of the split that a row is on, and the chance of it."""
    law, batch, arms = part.propensity, part.batch, part.propensity.kind.arms
    sides, chances = (list(x.unbind(-1)[:arms]) for x in (part.decoded.received, law.basis_mean[0]))
    for k, (i, arm) in enumerate(law.kind.mains):
        if law.kind.event_shape and i not in law.kind.doses:  # A contrast keeps the others as seen.
            free = torch.arange(len(law.kind.columns)) == i
            chances[k] = law.given_the_rest(batch.treatment.masked_fill(free, arm), free)[0]
    for i, (dose, own, z, log_scale) in zip(
        law.kind.doses, law.surprises(batch.treatment), strict=True
    ):
        above = dose.score(own) - part.member.model.propensity.first_guess(batch, i)[0]
        sides.append(((above > 0) & dose.given(own)).float())
        chances.append(torch.special.ndtr(above / log_scale.exp() - z)[0].where(dose.given(own), 0))
    return {"treatment": torch.stack(sides, -1), "propensity": torch.stack(chances, -1)}


def _rank(part: HeldOut, *key: int) -> Tensor:
    """Each outcome's rank among its predictions, from 0 to 1; uniform if they are calibrated."""
    outcome, arm = part.batch.outcome, part.factual
    with seeded(*key):
        noise = torch.randn(RANK_DRAWS, *outcome.shape, len(arm.sides))
        jitter = torch.rand(outcome.shape)
    drawn = Drawn(
        part.member, part.units, part.batch, {}, part.decoded.fixed_at(arm), noise, (*key, 0)
    )
    simulated = drawn.replicates()
    below, tied = (simulated < outcome).sum(0), (simulated == outcome).sum(0)
    return (below + jitter * (tied + 1)) / (RANK_DRAWS + 1)


def _surprise(part: HeldOut, shift: Tensor) -> Tensor:
    """The outcome less its expectation with η shifted, scaled so that no unit dominates."""
    expected = part.expected(part.decoded.observed, shift)
    return (part.batch.outcome - expected) / part.member.model.likelihood.link.error_size(expected)


def _normal_scores(part: HeldOut, pit: Tensor) -> Tensor:
    return torch.special.ndtri(pit.clamp(1e-3, 1 - 1e-3)) * part.batch.observed


def _placebo(part: HeldOut, pit: Tensor, contrast: Tensor) -> Tensor:
    back = 1 + len(part.member.model.encoding.inputs.positions(OutcomeLags))
    earlier = _normal_scores(part, pit)[:, :-back, None]
    pair = contrast[:, back:] * (earlier != 0), earlier * (contrast[:, back:] != 0)
    return torch.stack([pair[0] * pair[1], pair[0] ** 2, pair[1] ** 2], -1).sum(1)


def _echoes(part: HeldOut, pit: Tensor) -> Tensor:
    """With a static u, one-step surprises are uncorrelated. With drift, nearby ones agree."""
    loadings = part.loadings(part.decoded.observed)[0]
    direction = torch.nn.functional.normalize(loadings, dim=-1)
    pull = direction * _normal_scores(part, pit)[..., None]
    lags = range(1, DRIFT_LAGS + 1)
    return torch.stack([(pull[:, lag:] * pull[:, :-lag]).sum((1, 2)) for lag in lags]).sum(0)
