"""Fitting the hazard of an event that ends a record, beside a measured outcome."""

import math
from dataclasses import replace

import torch

from cdvae_pyro.guides.amortised import AmortisedGuide
from cdvae_pyro.guides.standing import standing
from cdvae_pyro.inference.glm import glm
from cdvae_pyro.inference.stepwise import forward
from cdvae_pyro.models.transition import Atom, Regression, Transition, design, sources
from cdvae_pyro.terms import CHUNK_ROWS, Records


def with_ending(transition: Transition, records: Records, guide: AmortisedGuide) -> Transition:
    """Add a logit in the treatment, the outcome, the traits, and whatever else plainly matters.

    This is the joint model taken one row at a time: the traits are those that one member's
    ``guide`` reads off the record so far.
    """
    panel, encoding, found = records.panel, records.encoding, []
    for units in records.chunks(CHUNK_ROWS, records.sample()):
        batch = records.batch(units)
        values = sources(batch, encoding, (), standing(guide, batch).mean)
        ends = records.rows(units)[0] == torch.from_numpy(panel.final[units])[:, None]
        ends &= batch.present & torch.from_numpy(panel.ended[units])[:, None]
        found.append(torch.stack([*values, ends], -1)[batch.assigned | batch.recorded])
    *values, ends = torch.cat(found).T.double()

    kind, size = encoding.treatment, len(encoding.inputs)
    level = size + len(kind.terms)
    traits = range(level, level + 1 + len(kind.groups))
    forced = [0, *range(size, size + len(kind.mains)), *traits, len(values) - 1]
    lines = torch.stack(values).clamp(-4, 4)
    products = (lines @ lines.T).numpy(), (lines @ ends).numpy(), float(ends.sum())
    chosen = forward(*products, len(ends), forced, math.log(len(ends) + 100))
    # A response counts where its treatment is given.
    acting = [(k, j) for j, group in zip(traits[1:], kind.groups, strict=True) for k in group]
    terms = (
        *((Atom(source, -8.0, 8.0),) for source in chosen),
        *((Atom(size + k), Atom(j, -8.0, 8.0)) for k, j in acting),
    )
    weights, root = glm(design(terms, values), ends, 0 * ends, torch.sigmoid)
    ending = Regression((), False, terms, weights, root, torch.zeros(len(terms), 0))
    return replace(transition, ending=ending)
