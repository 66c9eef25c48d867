"""What the other members add to an effect that one member gives by itself."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cdvae_pyro.guides.amortised import Belief, Given
from cdvae_pyro.guides.evidence import EvidenceBelief, EvidenceGuide
from cdvae_pyro.guides.kalman import Filter
from cdvae_pyro.inference.ensemble import Ensemble
from cdvae_pyro.models.decoder import Arm, Decoded, Outcome, Theta, in_turn, inner
from cdvae_pyro.models.lasting import moved
from cdvae_pyro.terms import Batch


@dataclass(frozen=True)
class Disagreement:
    """Each member's effects in turn, ``(draw, unit, time)``, less their mean.

    One member cannot tell how unsure its loadings and hidden layers are. The others widen its
    draws and leave their mean alone, so a rough answer will do: they borrow the messages about η
    of its ``belief``, and take their prior for normal.
    """

    ensemble: Ensemble
    batch: Batch
    #: The serving member's run on the batch, and its belief.
    own: Decoded
    belief: Belief
    draws: int

    def by_row(self, sides: list[Tensor]) -> Tensor:
        """For the effect between two treatments of each row, given its past."""
        model = self.ensemble.model
        law = model.propensity(self.batch) if model.lasting else None
        decoded = model.decode(self.batch, law=law)
        latent = self._latent(decoded, "past")
        if model.lasting and law:
            traits = model.lasting.traits(law, self.batch, "past")
            decoded = moved(decoded, model.encoding.treatment, traits, None)
        return self._apart([decoded.arm(side) for side in sides], latent)

    def by_step(self, paths: list[Batch], theta: Theta) -> Tensor:
        """For the effect between two plans, along one simulated path under each."""
        model, last = self.ensemble.model, self.batch.present.sum(1) - 1
        latent = self._latent(model.decode(self.batch), "all")
        latent = latent[:, torch.arange(len(last)), last.clamp(max=latent.shape[2] - 1), None]
        traits = {name: value for name, value in theta.items() if name == "traits"}
        state = model.decoder.state_after(self.batch)
        return self._apart([model.decode(path, traits, state).observed for path in paths], latent)

    def _latent(self, decoded: Decoded, given: Given) -> Tensor:
        model, belief, arm = self.ensemble.model, self.belief, decoded.observed.linearised()
        if not isinstance(belief, EvidenceBelief):  # An encoder serves all its members at once.
            return self.ensemble.guide.belief(self.batch, arm, given).mean()
        moments = model.prior.components().moments()
        mean, variance = (moment.expand(model.members, 1, 1, -1) for moment in moments)
        pairs = zip(arm.sides, self.own.observed.linearised().sides, strict=True)
        apart = in_turn([side.offset - its.offset for side, its in pairs])
        shift = belief.shift - belief.precision * (apart + inner(arm.by_message, mean))[..., None]
        precision, decay = belief.precision[..., 0], EvidenceGuide(model).decay(self.batch)
        found = Filter(arm.by_message, precision.expand_as(apart), variance, decay)
        estimate = found.filtered if given == "past" else found.smoothed
        return mean + estimate(found.run(shift))[..., :: len(arm.sides), :, 0]

    def _apart(self, arms: list[Arm], latent: Tensor) -> Tensor:
        model = self.ensemble.model
        on, off = (Outcome(model.likelihood, *arm.at(latent)).mean for arm in arms)
        effects, turns = on - off, torch.arange(self.draws) % model.members
        shares = turns.bincount(minlength=model.members)[:, None, None] / self.draws
        # Members share most of their units, so as in any jackknife they differ less than they err.
        return ((effects - (shares * effects).sum(0)) * (model.members - 1) ** 0.5)[turns]
