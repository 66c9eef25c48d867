"""A unit's traits, as its record so far shows them: its level, and its response to each treatment.

Unlike u, whose axes differ between members, these mean the same to all of them.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cdvae_pyro.guides.amortised import AmortisedGuide
from cdvae_pyro.models.lasting import trait_loadings
from cdvae_pyro.panel.panel import Panel
from cdvae_pyro.terms import Batch


class Standing(NamedTuple):
    """The traits once each row has happened, in typical one-step errors of the outcome."""

    mean: Tensor  # (unit, time, trait)
    #: Their covariance with each other, and with u.
    covariance: Tensor  # (unit, time, trait, trait)
    with_latent: Tensor  # (unit, time, latent, trait)


@torch.no_grad()
def standing(guide: AmortisedGuide, batch: Batch) -> Standing:
    """As one member's guide sees these records."""
    model, last = guide.model, batch.map(lambda field: field[:, -1:])
    absent = dict.fromkeys(("present", "assigned", "recorded", "observed"), last.present & False)
    longer = Batch.in_turn([batch, replace(last, **absent)])
    decoded, spread = (
        model.decode(longer, law=(law := model.propensity(longer))),
        model.encoding.outcome.spread,
    )
    belief = guide.belief(longer, decoded.observed, "past")
    loadings = trait_loadings(decoded, law.kind)[0, :, :-1] / spread
    mean = (loadings * belief.mean()[0, :, 1:, None]).sum(-1)
    if model.lasting is not None:
        mean = mean + model.lasting.traits(law, longer, "now")[0, :, :-1, 0, :, 0] / spread
    with_latent = belief.covariance()[0, :, 1:].float() @ loadings.mT
    return Standing(mean, loadings @ with_latent, with_latent)


def heard_ending(guide: AmortisedGuide, batch: Batch, panel: Panel, units: np.ndarray) -> Tensor:
    """How far it moves u, ``(unit, 1, latent)``, that an event did or did not end each final row.

    That a unit lived through its earlier rows is already in what the model expects of later ones.
    """
    model, ended = guide.model, torch.from_numpy(panel.ended[units]).float()[:, None]
    last = torch.arange(len(units)), torch.from_numpy(panel.final[units] - panel.starts[units])
    mean, covariance, with_latent = (field[last][:, None] for field in standing(guide, batch))
    row, steps = batch.map(lambda field: field[last][:, None]), torch.eye(mean.shape[-1])
    odds, *moved = (
        model.transition.ending_odds(row, model.encoding, {"standing": traits})
        for traits in (mean, *(mean + step for step in steps))
    )
    slopes, hazard = (torch.stack(moved, -1) - odds[..., None])[..., None], odds.sigmoid()
    damping = 1 + hazard * (1 - hazard) * (slopes.mT @ covariance @ slopes)[..., 0, 0]
    surprise = (ended - hazard) * (row.assigned | row.recorded) / damping
    return (with_latent @ slopes)[..., 0] * surprise[..., None]
