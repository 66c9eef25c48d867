"""Weighing lasting confounding against the carry-over that could pass for it."""

import math
from itertools import product
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from cdvae_pyro.inference.ensemble import Ensemble
from cdvae_pyro.inference.random_effects import Solution
from cdvae_pyro.inference.working_model import Summary, summarise
from cdvae_pyro.models.lasting import Lasting
from cdvae_pyro.terms import Records

Confounding = Literal["auto", "none", "lasting"]
#: Before any data, the chances that traits drive no treatment; only a unit's first, through a past
#: that the panel lacks; all alike; or both of those.
CHANCES = {"auto": (0.6, 0.2, 0.1, 0.1), "lasting": (0.0, 0.0, 0.5, 0.5)}


class Weighed(NamedTuple):
    """One side's posterior over the weights of the surprises, under each of :data:`CHANCES`."""

    log_evidence: Tensor
    mean: Tensor
    covariance: Tensor
    #: The mean weights of the covariates' surprises.
    hinted: Tensor
    #: How far the design can tell confounding from an effect, from 0 to 1.
    separable: float


def weigh(
    ensemble: Ensemble, records: Records, setting: Confounding
) -> tuple[Lasting | None, float, float]:
    """The adjustment, unless it is too small to matter; its chance; and how separable it is."""
    summaries = summarise(ensemble, records)
    sides = [_weighed(summary, setting) for summary in summaries]
    fits = sum((side.log_evidence for side in sides), torch.tensor(CHANCES[setting]).double().log())
    blocks = zip(*(side.covariance for side in sides), strict=True)
    covariances = torch.stack([torch.block_diag(*own) for own in blocks])
    _, mean, covariance = _mixed(fits, torch.cat([side.mean for side in sides], 1), covariances)
    # The working model is not the truth, and no number of units removes that error. Over skewed
    # traits, nonlinear outcomes and other links, it has been a thirteenth of the adjustment.
    covariance = covariance + (mean / 13).outer(mean / 13)
    found = 1 - float(fits.softmax(0)[0]), max(side.separable for side in sides)
    # Each weight in standard errors of an average effect, of which first rows are only a part.
    part = torch.tensor([1] + [records.panel.n_units / len(records.panel)] * 2)
    part = part.repeat_interleave(len(records.encoding.treatment.mains))
    scale = torch.cat([(s.sizes * part).flatten().sqrt() / s.noise for s in summaries]) + 1e-6
    sizes, axes = torch.linalg.eigh(scale[:, None] * covariance * scale)
    # An adjustment that is far within one of those fades to nothing, and so costs queries no time.
    # So does one too unlikely to reach a 90% interval, which its variance would widen all the same.
    size, odds = (
        (scale * mean).square().sum() + sizes.sum(),
        (fits[1:].logsumexp(0) - fits[0]).exp(),
    )
    if (share := 1 - 0.3**2 / (size + 1e-30) - 0.05 / odds) <= 0:
        return None, *found
    mean, sizes = share * mean, share * sizes
    kept = sizes.cumsum(0) > 0.01 * sizes.sum()
    root = axes[:, kept] * sizes[kept].sqrt() / scale[:, None]
    shape = len(summaries), *summaries[0].sizes.shape
    weights = torch.cat([mean[:, None], root], 1).unflatten(0, shape)
    hinted = (share * fits.softmax(0) @ side.hinted for side in sides)
    probes = [s.probes @ own.float()[:, None] for s, own in zip(summaries, hinted, strict=True)]
    memory = torch.stack([summary.memory for summary in summaries])
    return Lasting(memory, weights.float(), torch.stack(probes)), *found


def _weighed(summary: Summary, setting: Confounding) -> Weighed:
    """Average over how long and how large carry-over is."""
    noise, ages = summary.noise, summary.ages
    trait, place = torch.meshgrid(*map(torch.arange, summary.sizes.shape), indexing="ij")
    # The kinds of weight: later rows', the first row's for good, and the first row's for itself.
    kind, trait = (3 * place // place.shape[1]).flatten(), trait.flatten()
    # A trait's standard deviation goes with log odds of about 1.
    spread = (summary.spread**2 + (0.2 * noise) ** 2).sqrt()[trait]
    slab, own, size = spread * (kind < 2), spread * ((kind == 2) & (trait == 0)), len(spread)
    precision, natural = _tempered(summary.solution, slab)

    # All covariates together may tell about as much as that.
    hints = summary.probes.shape[-1]
    hinting = spread[0] * torch.eye(hints) / max(hints, 1) ** 0.5

    def posterior(carried: Tensor, driven: Tensor) -> tuple[Tensor, ...]:
        """For each row of prior scales: the log evidence; the weights' mean and covariance; that
        mean's sampling variance; and the mean weights of the covariates' surprises."""
        news = torch.block_diag(0 * carried[0].diag(), hinting, driven + own.diag())
        root = (news + pad(noise * carried, (0, hints + size)).diag_embed()).double()
        inner = torch.linalg.inv(root.mT @ precision @ root + torch.eye(len(news)))
        covariance = root @ inner @ root.mT
        mean, last = covariance @ natural, covariance[:, -size:]
        found = mean[:, -size:], last[..., -size:], last @ precision @ last.mT
        return (mean @ natural + inner.logdet()) / 2, *found, mean[:, -size - hints : -size]

    at_stake = summary.sizes.flatten() * (kind < 2)
    left = posterior(pad(10.0 * (ages >= 0), (0, summary.lags), value=10)[None], slab.diag())[2][0]
    left = left.diagonal()
    separable = float(1 - (at_stake @ left) / (at_stake @ slab**2).clamp(min=1e-30))
    # Unless another treatment follows, only the model's form would tell the two apart.
    separable = min(separable, 10 * summary.changing)
    trust = 1.0 if setting == "lasting" else min(max(4 * separable - 1.5, 0), 1)

    ends = sorted({min(end, int(ages.max())) for end in (1, 2, 4, 7, 13, 24)})
    fading = [scale * ((ages > 0) & (ages <= end)) for end in ends for scale in (0.03, 0.3)]
    carry = [(0 * ages, 0.3), *((each, 0.7 / len(fading)) for each in fading)]
    # An effect that never fades leaves nearly the trace that a trait does. But a trait also gives
    # its unit a habit of treatment, which would be a coincidence beside such an effect.
    endless = 0.02 * math.exp(-min(max(summary.habit, 0), 20))
    longer = (0 * ages, 0.75), (0.5 * (ages == 0), 0.2), (0.5 * (ages < 0), endless)
    # In the same way a covariate's lags can pass for its news, and are either absent or not.
    cases = list(product(carry, longer, (0.0, 0.3)))
    prior = torch.tensor([p * q / 2 for (_, p), (_, q), _ in cases]).log()
    scales = [pad(a + b, (0, summary.lags), value=lag) for (a, _), (b, _), lag in cases]
    found = []
    # Roots of the weights' prior. A trait that drives all treatments gives both kinds one weight.
    first, later = (slab * (kind == 1)).diag(), (slab * (kind == 0)).diag()
    alike = later + later.roll(place.shape[1] // 3, 0)
    for driven in (0 * first, first, alike, alike + first):
        fits, means, whole, sampling, hinted = posterior(torch.stack(scales), driven)
        # Unless it is asked for, what the data leave open of the prior is no claim of the fit's.
        fit, mean, covariance = _mixed(
            fits + prior, means, whole if setting == "lasting" else sampling
        )
        # Without confounding, a first row that stands out has an effect of its own.
        share = trust * driven.any()
        hinted = (fits + prior).softmax(0) @ hinted
        found.append((fit, share * mean, share * covariance, share * hinted))
    return Weighed(*map(torch.stack, zip(*found, strict=True)), separable)  # type: ignore[call-arg, arg-type]


def _mixed(fits: Tensor, means: Tensor, covariances: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The log of the total weight, the mean and the covariance of a mixture."""
    apart = means - (mean := (shares := fits.softmax(0)) @ means)
    covariance = torch.tensordot(shares, covariances, 1) + (shares * apart.T) @ apart
    return fits.logsumexp(0), mean, covariance


def _tempered(found: Solution, slab: Tensor) -> tuple[Tensor, Tensor]:
    """The likelihood, widened for what the working model gets wrong.

    Units may vary more than it expects. And what the networks explain but it leaves as noise can
    pass for confounding however many units there are, by up to a quarter of the prior's ``slab``.
    """
    sizes, axes = torch.linalg.eigh(found.precision)
    kept = sizes > 1e-7 * sizes[-1].clamp(min=1)
    wide, narrow = axes[:, kept] * sizes[kept].sqrt(), axes[:, kept] / sizes[kept].sqrt()
    excess, turn = torch.linalg.eigh(narrow.T @ found.scatter @ narrow)
    shrunk = wide @ (turn / excess.clamp(min=1)) @ turn.T
    precision, unexplained = shrunk @ wide.T, max(1 - 1 / found.noise, 0)
    bias = pad(unexplained * slab / 4, (len(sizes) - len(slab), 0))
    damping = torch.linalg.inv(precision * bias**2 + torch.eye(len(bias)))
    return damping @ precision, damping @ shrunk @ narrow.T @ found.natural
