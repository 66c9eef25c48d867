"""What a unit's treatments tell about its lasting traits.

If a trait drives treatment, a row that is treated against the odds raises the trait's expectation,
and by less the more earlier rows have revealed. This is the joint model, in which the treatment
loads on u, taken one row at a time: p(w_t | past) p(u | past, w_t) in place of
p(u | past) p(w_t | past, u). A covariate that goes with a trait brings news in the same way.
"""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from cdvae_pyro.models.decoder import Decoded
from cdvae_pyro.models.treatment_law import TreatmentLaw
from cdvae_pyro.terms import Batch
from cdvae_pyro.terms.treatment import Treatment

#: Whose treatments are heard: the earlier rows', those and the row's own, or the whole record's.
Heard = Literal["past", "now", "all"]


def surprises(law: TreatmentLaw, batch: Batch, memory: Tensor, heard: Heard) -> Tensor:
    """Sums of treatments less their propensities, ``(member, unit, time, trait, 3 * main)``.

    A row counts half once as many outcomes are known as a trait's ``memory``. The first row's
    treatment also follows a past that the panel lacks, so it has columns of its own: after the
    later rows' come the first row's for good, and then the first row's for that row alone.
    """
    errors = law.score(batch.treatment) * batch.assigned[..., None]
    seen = (batch.recorded.cumsum(-1) - batch.recorded.long())[..., None, None]
    errors = errors[..., None, :] / (1 + seen / memory.to(errors)[:, None])
    steps = torch.cat([errors * (seen > 0), errors * (seen == 0)], -1)
    if heard == "all":
        sums = steps.sum(2, keepdim=True).expand_as(steps)
    else:
        sums = steps.cumsum(2)
        sums = sums if heard == "now" else pad(sums[:, :, :-1], (0, 0, 0, 0, 1, 0))
    return torch.cat([sums, errors * ((seen == 0) & (heard == "now"))], -1)


def hints(batch: Batch, probes: Tensor, memory: Tensor, heard: Heard) -> Tensor:
    """Sums of the covariates' surprises, ``(unit, time, column)``, which fade as treatments' do.

    The ``(input, 2, column)`` probes give those of a later row, and those of a first one.
    """
    later, first = (
        batch.inputs.clamp(-8, 8) @ probe.to(batch.inputs) for probe in probes.unbind(1)
    )
    position = torch.arange(batch.shape[1], device=later.device)[:, None]
    steps = (later / (1 + position / memory)).where(position > 0, first) * batch.present[..., None]
    return steps.sum(1, keepdim=True).expand_as(steps) if heard == "all" else steps.cumsum(1)


def trait_loadings(decoded: Decoded, kind: Treatment) -> Tensor:
    """How u moves the level and each response, ``(member, unit, time, trait, latent)``."""
    centre = torch.tensor(kind.centre)
    points = [
        centre,
        *(centre.index_add(0, torch.tensor(g), torch.ones(len(g))) for g in kind.groups),
    ]
    level, *others = (decoded.arm_at(point).linearised().loadings for point in points)
    return torch.stack([level, *(other - level for other in others)], -2)


@dataclass(frozen=True)
class Lasting:
    """How far those surprises move a unit's traits: its level, and its response to each treatment.

    Traits are on the scale of η, on each side of the decoder.
    """

    memory: Tensor  # (side, trait)
    #: The posterior mean, and then a root of the covariance.
    weights: Tensor  # (side, trait, 3 * main, 1 + direction)
    #: What each side's level hears of the covariates, as :func:`hints` takes it.
    probes: Tensor  # (side, input, 2, 1)

    def traits(self, law: TreatmentLaw, batch: Batch, heard: Heard) -> Tensor:
        """What that news adds to them, ``(member, unit, time, side, trait, 1 + direction)``."""
        sides = [
            torch.einsum("...jc,jcd->...jd", x := surprises(law, batch, memory, heard), own.to(x))
            for memory, own in zip(self.memory, self.weights, strict=True)
        ]
        for side, probes, memory in zip(sides, self.probes, self.memory, strict=True):
            side[..., 0, :1] += hints(batch, probes, memory[0], heard)
        return torch.stack(sides, -3)


def shifts(decoded: Decoded, kind: Treatment, traits: Tensor) -> Tensor:
    """What the first side's traits add to each part, ``(part, member, unit, time, column)``."""
    into = traits.new_zeros(len(decoded.parts), 1 + len(kind.groups))
    into[0, 0] = 1
    for trait, group in enumerate(kind.groups, 1):
        into[0, trait] = sum(decoded.centre[k] - kind.centre[k] for k in group)
        for terms in [group] if group in decoded.effects else [(k,) for k in group]:
            into[1 + decoded.effects.index(terms), trait] = 1
    return torch.einsum("pj,...jd->p...d", into, traits[..., 0, :, :])


def moved(decoded: Decoded, kind: Treatment, traits: Tensor, doubt: Tensor | None) -> Decoded:
    """The same rows with these traits in place of any others, and any draws of their error.

    ``doubt`` is standard normal, ``(draw, direction)`` or else one draw for each row.
    """
    hurdle = decoded.hurdle and moved(decoded.hurdle, kind, traits[..., 1:, :, :], doubt)
    found, unmoved = shifts(decoded, kind, traits), decoded.unmoved or decoded.parts
    pairs = zip(unmoved, found[..., :1], strict=True)
    parts = tuple(part + pad(shift, (0, part.shape[-1] - 1)) for part, shift in pairs)
    moves = None
    if doubt is not None:
        by_row = doubt[:, None, None] if doubt.dim() == 2 else doubt
        moves = torch.einsum("p...d,...d->p...", found[..., 1:], by_row)
    return replace(decoded, parts=parts, unmoved=unmoved, moves=moves, hurdle=hurdle)
