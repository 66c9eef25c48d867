"""Everything that training learns, and all that it takes to build that again."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import nn

from cdvae_pyro.guides.amortised import AmortisedGuide
from cdvae_pyro.guides.encoder import Encoder, EncoderGuide
from cdvae_pyro.guides.evidence import EvidenceGuide
from cdvae_pyro.likelihoods import Likelihood
from cdvae_pyro.models.architecture import Architecture, Network
from cdvae_pyro.models.assignment import Propensity
from cdvae_pyro.models.cdvae import Model
from cdvae_pyro.models.heads import Heads
from cdvae_pyro.models.lasting import Lasting
from cdvae_pyro.models.latent import Latent, Static
from cdvae_pyro.models.members import member_view, stacked, tensors
from cdvae_pyro.models.mixed import MixedDecoder
from cdvae_pyro.models.network import NetworkDecoder
from cdvae_pyro.models.priors import Prior, StandardNormal
from cdvae_pyro.models.transition import Transition
from cdvae_pyro.models.two_part import TwoPart
from cdvae_pyro.panel.panel import Panel
from cdvae_pyro.terms import CHUNK_ROWS, Encoding, Records

#: A lone member holds out one of this many folds.
LONE_FOLDS = 5


class Ensemble(nn.Module):
    """The members' model and guide. Member m never trains on the units of fold m."""

    def __init__(self, model: Model, guide: AmortisedGuide) -> None:
        super().__init__()
        self.model, self.guide = model, guide

    def folds(self, panel: Panel) -> np.ndarray:
        """Each unit's fold."""
        return panel.folds(self.model.members if self.model.members > 1 else LONE_FOLDS)

    def by_fold(
        self, records: Records, cells: int, units: np.ndarray | None = None
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Chunks of units, each with the member that holds them out, or else the only member."""
        units = np.arange(records.panel.n_units) if units is None else units
        owners = self.folds(records.panel)[units] % self.model.members
        for fold in range(self.model.members):
            yield from ((fold, chunk) for chunk in records.chunks(cells, units[owners == fold]))

    def unseen(self, records: Records, units: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """:meth:`by_fold` for those of these units that some member never trains on."""
        held_out = self.folds(records.panel)[units] < self.model.members
        return self.by_fold(records, CHUNK_ROWS, units[held_out])

    def view(self, members: slice) -> Ensemble:
        """Some of the members, sharing this ensemble's parameters."""
        shared = self.model.encoding, self.model.transition, self.model.lasting
        return member_view(self, members, shared).eval()

    def views(self) -> list[Ensemble]:
        """Each member by itself."""
        return [self.view(slice(member, member + 1)) for member in range(self.model.members)]

    @torch.no_grad()
    def take(self, other: Ensemble, *, propensity: bool) -> None:
        """Copy either the propensity or all the rest, since the two peak at different times."""
        theirs = tensors(other)
        for name, tensor in tensors(self).items():
            if name.startswith("model.propensity.") == propensity:
                tensor.copy_(theirs[name])


@dataclass(frozen=True)
class Parts:
    """The modules that a user may replace, as for a single model and named as their settings.

    Without ``heads`` η is linear in u, and without a ``guide`` the evidence guide serves.
    """

    likelihood: Likelihood
    prior: Prior = field(default_factory=StandardNormal)
    latent: Latent = field(default_factory=Static)
    heads: Heads | None = None
    guide: Encoder | None = None


@dataclass(frozen=True)
class Blueprint:
    """A model but for its parameters. Building from it consults no default."""

    encoding: Encoding
    architecture: Architecture
    transition: Transition
    parts: Parts
    lasting: Lasting | None = None

    def build(self, members: int) -> Ensemble:
        """An untrained ensemble, drawn with torch's global generator."""
        encoding, plan, parts = self.encoding, self.architecture.decoder, self.parts
        sides = [(encoding, parts.likelihood.predictors)]
        if encoding.outcome.link.hurdle:
            sides.append((replace(encoding, outcome=encoding.outcome.hurdle), ()))
        decoders = [
            NetworkDecoder(plan, own, members, predictors, parts.heads)
            if isinstance(plan, Network)
            else MixedDecoder(plan, own, members, predictors, side, len(sides))
            for side, (own, predictors) in enumerate(sides)
        ]
        decoder = TwoPart(*decoders) if len(decoders) > 1 else decoders[0]
        model = Model(
            encoding,
            self.transition,
            decoder,
            stacked(parts.likelihood, members),
            stacked(parts.prior, members, decoder.latent_dim),
            stacked(parts.latent, members, decoder.latent_dim),
            Propensity(self.architecture.propensity, encoding, members),
            self.lasting,
        )
        if parts.guide is None:
            return Ensemble(model, EvidenceGuide(model))
        return Ensemble(model, EncoderGuide(model, self.architecture, parts.guide))
