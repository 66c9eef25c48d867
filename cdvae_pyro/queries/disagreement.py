"""What the other members add to an effect that one member gives by itself."""

import torch
from torch import Tensor

from cdvae_pyro.guides.amortised import Belief
from cdvae_pyro.guides.evidence import EvidenceBelief, EvidenceGuide
from cdvae_pyro.guides.kalman import Filter
from cdvae_pyro.inference.ensemble import Ensemble
from cdvae_pyro.models.decoder import Decoded, Outcome, in_turn, inner
from cdvae_pyro.models.lasting import moved
from cdvae_pyro.terms import Batch


def disagreement(
    ensemble: Ensemble, batch: Batch, own: Decoded, belief: Belief, draws: int, sides: list[Tensor]
) -> Tensor:
    """Each member's effects given the past in turn, ``(draw, unit, time)``, less their mean.

    One member cannot tell how unsure its loadings and hidden layers are. The others widen its
    draws and leave their mean alone, so a rough answer will do: they borrow the messages about η
    of its ``belief``, and take their prior for normal.
    """
    model, guide = ensemble.model, EvidenceGuide(ensemble.model)
    law, moments = model.propensity(batch), model.prior.components().moments()
    decoded = model.decode(batch, law=law)
    mean, variance = (moment.expand(model.members, 1, 1, -1) for moment in moments)
    arm = decoded.observed.linearised()
    if isinstance(belief, EvidenceBelief):
        pairs = zip(arm.sides, own.observed.linearised().sides, strict=True)
        apart = in_turn([side.offset - its.offset for side, its in pairs])
        shift = belief.shift - belief.precision * (apart + inner(arm.by_message, mean))[..., None]
        precision = belief.precision[..., 0].expand_as(apart)
        past = Filter(arm.by_message, precision, variance, guide.decay(batch))
        latent = mean + past.filtered(past.run(shift))[..., :: len(arm.sides), :, 0]
    else:  # An encoder serves all its members at once.
        latent = ensemble.guide.belief(batch, arm, "past").mean()
    if model.lasting is not None:
        traits = model.lasting.traits(law, batch, "past")
        decoded = moved(decoded, model.encoding.treatment, traits, None)
    arms = map(decoded.arm, sides)
    on, off = (Outcome(model.likelihood, *each.at(latent)).mean for each in arms)
    effects, turns = on - off, torch.arange(draws) % model.members
    shares = turns.bincount(minlength=model.members)[:, None, None] / draws
    return (effects - (shares * effects).sum(0))[turns]
