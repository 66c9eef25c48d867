"""Letting held-out units say how much of the spread in effects is real."""

import math
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cdvae_pyro.guides.evidence import EvidenceBelief, EvidenceGuide
from cdvae_pyro.guides.messages import Messages
from cdvae_pyro.inference.ensemble import Ensemble
from cdvae_pyro.inference.sharing import decorrelated
from cdvae_pyro.inference.significance import z_score
from cdvae_pyro.models.cdvae import Model
from cdvae_pyro.models.network import NetworkDecoder
from cdvae_pyro.terms import Records

#: The share of the variance of u's part that the past must show, for its test to count half.
LITTLE = 0.05
#: What that part may be multiplied by. Training units make it look too small, since the other terms
#: are fitted to their differences too.
SCALES = (1.0, 1.2, 1.45)


class Rows(NamedTuple):
    """Complete rows as a member that never saw them meets them, given only their past."""

    #: The unit or, if there are any, its cluster; and the row's :attr:`Records.cells`.
    unit: Tensor
    cell: Tensor
    #: The slope of the log density in η, and its curvature.
    score: Tensor
    information: Tensor
    #: What u's part of the effect adds to that log density, at each of :data:`SCALES`.
    gain: Tensor
    #: What each effect is multiplied by, less the propensity's mean of that.
    contrast: Tensor  # (row, effect)
    #: Each effect's parts: the additive terms', the hidden layers', u's given the past and all.
    sources: Tensor  # (row, effect, 4)
    #: The variance that u gives those effects times their contrasts, before any outcome.
    variance: Tensor


@torch.no_grad()
def confirm(ensemble: Ensemble, records: Records) -> None:
    """Scale each source of differences in the effect by the share that held-out units bear out.

    A row's surprise is regressed on each source's departure from its mean times the treatment's
    departure from its propensity. That last factor has mean 0 whatever the baseline or the noise
    get wrong, so misfit there cannot pass for an effect.
    """
    for side in range(len(ensemble.model.decoder.sides)):
        _confirm(ensemble, records, side)


def _confirm(ensemble: Ensemble, records: Records, side: int) -> None:
    decoder, views = ensemble.model.decoder.sides[side], ensemble.views()
    assert isinstance(decoder, NetworkDecoder)
    effects = decoder.last_layer()[1:]
    weights = torch.stack([torch.cat([x.weight[..., i] for x, i in own], -1) for own in effects], 1)
    deep = [torch.full_like(layer.family, layer is decoder.readout) for layer, _ in effects[0]]
    source_of = torch.nn.functional.one_hot(torch.cat(deep), 2).float()
    source_of[0] = 0  # The intercept is no departure.

    found, centres = [], weights.new_zeros(*weights.shape[:2], 4)
    for member, chunks in groupby(ensemble.unseen(records, records.sample()), itemgetter(0)):
        model, split = views[member].model, weights[member, ..., None] * source_of
        parts = [_rows(model, records, units, side, split) for _, units in chunks]
        rows = Rows(*map(torch.cat, zip(*parts, strict=True)))
        weight = (rows.information[:, None] * rows.contrast**2)[..., None]
        centres[member] = (weight * rows.sources).sum(0) / weight.sum(0).clamp(min=1e-12)
        found.append(rows._replace(sources=rows.sources - centres[member]))
    kept = _shares(Rows(*map(torch.cat, zip(*found, strict=True))))

    weights = weights * (1 - source_of @ (1 - kept[:2]))
    weights[..., 0] += centres[..., :2] @ (1 - kept[:2]) / decoder.spread
    sizes = [len(layer.family) for layer, _ in effects[0]]
    for columns, own in zip(effects, weights.unbind(1), strict=True):
        for (layer, i), part in zip(columns, own.split(sizes, -1), strict=True):
            layer.weight[..., i] = part
    for loadings in decoder.loadings():
        loadings[:, :, 1:] *= kept[2]


def _rows(model: Model, records: Records, units: np.ndarray, side: int, split: Tensor) -> Rows:
    """``split`` holds each effect's weights, in one column for each source that has any."""
    law = model.propensity(batch := records.batch(units))
    decoded, mean = model.decode(batch, law=law), law.basis_mean
    guide, arm, own = EvidenceGuide(model), decoded.observed, slice(side, None, len(decoded.sides))
    baseline, *effects = (part[..., 1 : 1 + model.latent_dim] for part in decoded.sides[side].parts)
    belief, without = guide.belief(batch, arm, "past"), arm.by_message.clone()
    without[..., own, :] = baseline
    precision, shift = belief.precision[..., 0], belief.shift[..., 0]
    messages, decay = Messages(precision[None], shift[None]), guide.decay(batch)

    def predicted(loadings: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The log density up to a constant, its slope and its curvature, under these loadings."""
        found = EvidenceBelief(model.prior.components(), decay, loadings, messages, "past", 1)
        s, spread = (loadings * found.mean()).sum(-1)[0], found.filter.spread[..., 0]
        innovation, damping = shift - precision * s, 1 + precision * spread
        density = s * (shift + innovation) + spread * innovation**2 / damping - damping.log()
        by_row = density.unflatten(-1, (batch.shape[1], -1)).sum(-1)
        return by_row / 2, (innovation / damping)[:, own], (precision / damping)[:, own]

    density, score, information = predicted(arm.by_message)
    whole = belief.filter.smoothed(belief.filter.run(belief.shift))[:, :: own.step, :, 0]
    latent, designs = (
        torch.stack(torch.broadcast_tensors(belief.mean()[0], whole), -1),
        decoded.sides[side].designs.matrices()[1:],
    )
    sources = [
        torch.cat([design @ weights, (effect[0, ..., None] * latent).sum(-2)], -1)
        for design, weights, effect in zip(designs, split, effects, strict=True)
    ]
    received, expected = (
        torch.stack(decoded.contrasts(x), -1) for x in (decoded.received, mean[0])
    )
    wider = [predicted(without.lerp(arm.by_message, scale))[0] for scale in SCALES[1:]]
    gain = torch.stack([density, *wider], -1) - predicted(without)[0][..., None]
    unit = torch.from_numpy(records.panel.clusters[units])[:, None].expand_as(score)
    contrast = received - expected
    variance = (contrast[..., None] * torch.stack(effects, -2)[0]).sum(-2).square().sum(-1)
    cell = records.cells[records.rows(units)[0]]
    found = unit, cell, score, information, gain, contrast, torch.stack(sources, -2), variance
    return Rows(*(x[batch.observed] for x in found))


def _shares(rows: Rows) -> Tensor:
    """How much to keep of the additive terms', the hidden layers' and u's parts."""
    terms = (rows.contrast[..., None] * rows.sources).sum(1).double()
    # How many standard errors the held-out likelihood gains from u's part. Misfit can raise that
    # too, so it only tilts the odds, by no more than a precise test overrules.
    z = z_score(rows.unit.bincount(rows.gain[:, 0].double()))
    tilts = 0, 0, math.copysign(min(z**2, 4), z)
    # What units share with their cluster is mostly its shock, so they are compared within it.
    root = rows.information.double().sqrt().clamp(min=1e-9)
    errors, columns = decorrelated(rows.cell, rows.score / root, terms[:, :3] * root[:, None])
    share = partial(_real_share, rows.unit, errors)
    additive, deep, latent = map(share, columns.T, tilts, strict=True)
    # The past may show next to nothing of u's part, as when treatment never stops or never changes.
    # That gain then decides by itself.
    past, whole = rows.information.double() @ terms[:, 2:] ** 2
    shown = past**2 / (past**2 + (LITTLE * whole) ** 2 + 1e-30)
    scale = rows.gain.sum(0).softmax(0) @ torch.tensor(SCALES)
    real = shown * latent + (1 - shown) * (1 - max(z, 1) ** -2)
    # That is a share of the estimates. Where records reveal little of u they go with the square of
    # the loadings, so its root shrinks them enough, and keeps the intervals open.
    revealed = (whole / (rows.information @ rows.variance + 1e-30)).clamp(max=1)
    latent = scale * real ** ((1 + revealed) / 2)
    return torch.stack([additive, deep, latent]).float()


def _real_share(unit: Tensor, errors: Tensor, term: Tensor, tilt: float) -> Tensor:
    """The posterior mean of the share of a term that is real, with errors clustered by unit.

    Beforehand it is as likely to be none as all, or anything between, but for a ``tilt`` in the
    log odds of all against none.
    """
    total = term @ term + 1e-30
    slope = errors @ term / total
    by_unit = unit.bincount(term * (errors - slope * term))
    # Twice the usual variance, because each pair of folds both teaches and tests the other.
    variance = 2 * (by_unit @ by_unit) / total**2
    shares, prior = torch.linspace(0, 1, 51).double(), torch.ones(51)
    prior[[0, -1]] = len(prior) - 2
    fit = tilt * shares - (shares - 1 - slope) ** 2 / (2 * variance + 1e-6)
    return shares @ (prior.log() + fit).softmax(0)
