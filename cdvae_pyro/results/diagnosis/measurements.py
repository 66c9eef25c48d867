"""The held-out quantities that a diagnosis is made from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cdvae_pyro.data.tensors.features import Features
from cdvae_pyro.inference.ensemble import Ensemble
from cdvae_pyro.inference.seeding import seeded
from cdvae_pyro.results.held_out import HeldOut
from cdvae_pyro.results.support import CommonSupport

#: Simulated outcomes among which each real one is ranked.
RANK_DRAWS = 39
#: How many rows apart two surprises may be and still count toward the test for drift.
DRIFT_LAGS = 4


@dataclass(frozen=True)
class Measurements:
    """Arrays for each complete row, and scores for each unit that have mean 0 under the model.

    Attributes
    ----------
    balanced : ``(row, input)``
        The inputs whose balance is checked.
    unit_spread
        For each row, the variance across u of its effect on the scale of η.
    confounding : ``(unit, 2)``
        Σ_t (w_t − e_t) times what later rows teach about the baseline, and about the effect.
    heterogeneity
        Σ_t of the effect that the past predicts for this unit, times the surprise if it is ignored.
    drift
        Σ of products of nearby surprises that bear on the same direction of u.
    activity : ``(latent,)``
    """

    treatment: np.ndarray
    propensity: np.ndarray
    supported: np.ndarray
    pit: np.ndarray
    log_density: np.ndarray
    balanced: np.ndarray
    unit_spread: np.ndarray
    confounding: np.ndarray
    heterogeneity: np.ndarray
    drift: np.ndarray
    activity: np.ndarray

    @classmethod
    @torch.no_grad()
    def take(
        cls,
        parts: Iterable[HeldOut],
        ensemble: Ensemble,
        support: CommonSupport,
        features: Features,
        seed: int,
    ) -> Measurements:
        """Measure every part."""
        found: dict[str, list[Tensor]] = defaultdict(list)
        means: dict[Ensemble, list[Tensor]] = defaultdict(list)
        for index, part in enumerate(parts):
            batch, decoded = part.batch, part.decoded
            supported = support.arms(batch, ensemble.propensity(batch).mean(0)).all(-1)
            whole = part.member.guide.belief(batch, decoded.observed, "all").mean()
            off, on = (decoded.arm(w).linearised().loadings for w in (0.0, 1.0))
            prior_mean, prior_variance = part.member.model.prior.components().moments()
            with seeded(seed, index):
                pit = _rank(part)
            by_row = {
                "treatment": batch.treatment,
                "propensity": part.propensity[0],
                "supported": supported,
                "pit": pit,
                "log_density": part.log_density()[0],
                "balanced": batch.inputs[..., balanced_inputs(features)],
                "unit_spread": ((on - off) ** 2 * prior_variance).sum(-1)[0],
            }
            for name, values in by_row.items():
                found[name].append(values[batch.observed])

            counted = batch.observed & supported
            contrast = (batch.treatment - part.propensity) * counted
            learned = whole - part.latent[0]
            lessons = torch.stack([(b * learned).sum(-1) for b in (off, on - off)], -1)
            found["confounding"].append((contrast[..., None] * lessons).sum(2)[0])
            own = contrast * ((on - off) * (part.latent[0] - prior_mean)).sum(-1)
            found["heterogeneity"].append((own * _surprise(part, -own)).sum(2)[0])
            found["drift"].append(_echoes(part, pit))
            means[part.member].append(((whole - prior_mean) / prior_variance.sqrt())[0, :, 0])

        activity = [
            torch.linalg.eigvalsh(u.T @ u / len(u)).flip(0) for u in map(torch.cat, means.values())
        ]
        arrays = {name: torch.cat(values).numpy() for name, values in found.items()}
        return cls(**arrays, activity=torch.stack(activity).mean(0).numpy())


def balanced_inputs(features: Features) -> list[int]:
    """The covariates, the previous treatment and the previous outcome."""
    lags = [
        i for i, name in enumerate(features.names) if name in ("treatment lag 1", "outcome lag 1")
    ]
    return sorted({*features.positions("covariates"), *lags})


def _rank(part: HeldOut) -> Tensor:
    """Each outcome's rank among its predictions, from 0 to 1; uniform if they are calibrated."""
    arm, outcome = part.decoded.observed, part.batch.outcome
    mean, variance = part.moments(arm)
    eta = mean + variance.sqrt() * torch.randn(RANK_DRAWS, *outcome.shape)
    simulated = part.member.model.likelihood.distribution(eta, **arm.predictors).sample()
    below, tied = (simulated < outcome).sum(0), (simulated == outcome).sum(0)
    return (below + torch.rand(outcome.shape) * (tied + 1)) / (RANK_DRAWS + 1)


def _surprise(part: HeldOut, shift: Tensor) -> Tensor:
    """The outcome less its expectation with η shifted, scaled so that no unit dominates."""
    expected = part.expected(part.decoded.observed, shift)
    surprise = part.batch.outcome - expected
    if part.member.model.likelihood.support in ("count", "positive"):
        return surprise / (expected + expected.sqrt())
    return surprise


def _echoes(part: HeldOut, pit: Tensor) -> Tensor:
    """With a static u, one-step surprises are uncorrelated. With drift, nearby ones agree."""
    loadings = part.decoded.observed.linearised().loadings[0]
    direction = torch.nn.functional.normalize(loadings, dim=-1)
    surprise = torch.special.ndtri(pit.clamp(1e-3, 1 - 1e-3)) * part.batch.observed
    pull = direction * surprise[..., None]
    lags = range(1, DRIFT_LAGS + 1)
    return torch.stack([(pull[:, lag:] * pull[:, :-lag]).sum((1, 2)) for lag in lags]).sum(0)
