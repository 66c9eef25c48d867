"""The CDVAE's decoder: from a row's history to its offsets and loadings."""

from functools import partial

import torch
from pyro.distributions import Normal
from pyro.distributions.torch_distribution import TorchDistributionMixin
from torch import Tensor, nn

from cdvae_pyro.models.architecture import Network
from cdvae_pyro.models.decoder import Decoded, Decoder, Theta
from cdvae_pyro.models.designs import Block, Designs
from cdvae_pyro.models.heads import ForEachTerm, Heads
from cdvae_pyro.models.layers import CalendarTerm, Column, Curves, Dense, bounded
from cdvae_pyro.models.members import PerMember
from cdvae_pyro.models.representations import representation
from cdvae_pyro.terms import Batch, Encoding
from cdvae_pyro.terms.terms import Start, Timing


class NetworkDecoder(Decoder):
    """A linear map of the inputs plus a linear map of a learned representation of them.

    The offsets also get a curve in each continuous input, and the baseline's a calendar term. With
    the rest shrunk away this is a mixed-effects model, which is what it falls back to when data are
    few. Outputs are corrections to the batch's ``anchor``, in units of its ``spread`` times a
    learned power of the size of the unit's steps. A few steady terms are not so stretched.

    ``predictors`` names the likelihood's further ones. Without ``heads``, η is linear in u.
    """

    #: What the inputs that stretch were divided by.
    log_units: Tensor

    def __init__(
        self,
        plan: Network,
        encoding: Encoding,
        members: int,
        predictors: tuple[str, ...],
        heads: Heads | None,
    ) -> None:
        super().__init__()
        self.plan, self.predictors, self.latent_dim = plan, predictors, plan.latent_dim
        self.outcome, self.basis = encoding.outcome, encoding.treatment.basis
        self.spread = encoding.outcome.spread
        self.representation = hidden = representation(plan.hidden, encoding.inputs, members)
        self.follows = bool(plan.following)
        self.linear, parts = heads is None, 1 + len(plan.effects)
        heads = ForEachTerm(heads, len(plan.centre)) if heads and len(plan.centre) > 1 else heads
        self.heads = heads and PerMember.built(heads, members, hidden.width, plan.latent_dim)
        self.linear_dim = plan.latent_dim if self.linear else 0
        self.outputs = outputs = 1 + self.linear_dim + len(predictors)
        self.skip = Dense(members, hidden.families, parts * outputs)
        self.readout = Dense(members, ["hidden"] * hidden.width, parts * outputs, gain=0.1)
        self.curves = Curves(members, plan.bumps, parts)
        self.calendar = CalendarTerm(members, encoding.calendar.periods, 1)
        self.stretch = Dense(members, list(map(str, plan.stretching)), parts * 3)
        self.steady = Dense(members, ["steady"] * (len(plan.steady) + len(plan.following)), parts)
        self.register_buffer("log_units", encoding.inputs.scale[[*plan.stretching]], False)
        self.unseen_shocks = (sum(c.layer.weight.shape[1] for c in self.last_layer()[0]) - 2,)

        # The main intercepts are never shrunk, or the average effect would be pulled toward 0. Nor
        # is the propensity's term in the baseline, which in effect centres the treatment on it.
        self.skip.fix(0, slice(1 + self.linear_dim, outputs))
        self.steady.fix(slice(1), slice(1 + plan.free))
        self.steady.fix(slice(None), 0)
        self.calendar.fix(-1, 0)
        # The main loadings' intercepts grow slowly from 0, and a learned variance would shut them
        # out. Those of bends and single arms must earn their place, or they widen every interval.
        for part, first in enumerate(range(1, (1 + plan.free) * outputs, outputs)):
            self.skip.fix(0, slice(first, first + self.linear_dim), 0.1 if part else 1.0)
        # Rows that lack a past are often all in one arm, and an effect's loadings and noise would
        # then take a share of what their baseline needs.
        at = encoding.inputs.positions
        lacking = [
            i for i, x in enumerate(plan.hidden.reads) if x in at(Start) + at(Timing, column=0)
        ]
        for first in range(outputs, parts * outputs, outputs):
            self.skip.fix(lacking, slice(first + 1, first + outputs), 1e-8)
        with torch.no_grad():
            # With loadings of exactly 0 the guide would hear nothing, and u would never be used.
            constants = self.skip.weight[:, 0].view(members, parts, outputs)
            constants[..., 1 : 1 + self.linear_dim].normal_(std=0.2)
            constants[:, 1:] *= plan.effect_start

    def forward(self, batch: Batch, theta: Theta, state: Tensor | None, mean: Tensor) -> Decoded:
        plan, inputs = self.plan, batch.read(self.representation.reads)
        hidden, state = self.representation(inputs, state)
        deep = self.readout(hidden).split(self.outputs, -1)
        steady, bumps = self._steady_terms(batch, mean), self.curves.basis(batch.inputs)
        clipped = [v.clamp(-plan.effect_bound, plan.effect_bound) for v in (steady, inputs)]
        linear = [[steady, inputs], *[clipped] * len(plan.effects)]
        smooth = list(self.curves(bumps).split(1, -1))
        smooth[0] = smooth[0] + self.calendar.at(batch.period, batch.trend)

        # Each part has three powers: for its offset, for all its loadings, and for the noise.
        logs, parts, units = self._log_stretches(batch).split(3, -1), [], []
        for k, (own, read) in enumerate(linear):
            part = deep[k] + self.skip(read, self.skip.weight.chunk(len(linear), -1)[k])
            offset, loadings, rest = part.split([1, self.linear_dim, len(self.predictors)], -1)
            # The baseline's network speaks in each row's own spread, which is wider in a first one.
            spread = self.spread if k else batch.spread[..., None]
            stretch, reach = logs[k][..., :2].exp().split(1, -1)
            fixed = self.steady(own, self.steady.weight[..., k, None])
            offset = stretch * (spread * offset + self.spread * smooth[k]) + self.spread * fixed
            offset = offset if k else offset + batch.anchor[..., None]
            loadings = loadings * (spread * reach) if self.linear else self._no_loadings(offset)
            further = list(rest.unbind(-1))
            if "log_scale" in self.predictors:
                column = self.predictors.index("log_scale")
                further[column] = self._noise(
                    further[column], None if k else logs[0][..., 2], batch
                )
            columns = [
                offset.movedim(-1, 1),
                loadings.movedim(-1, 1),
                *(x[:, None] for x in further),
            ]
            parts.append(torch.cat(columns, 1).movedim(1, -1))
            units.append(self.spread * stretch)
        blocks = partial(self._blocks, batch, linear, hidden, bumps, units)
        return Decoded(
            tuple(parts),
            self.predictors,
            self.basis,
            plan.centre,
            plan.effects,
            batch.treatment,
            Designs(blocks, batch.present.shape, theta.get("layer")),
            curve=None if self.linear else partial(self._run_heads, hidden),
            state=state,
        )

    def state_after(self, batch: Batch) -> Tensor | None:
        return self.representation.state_after(batch)

    def last_layer(self) -> list[list[Column]]:
        wide = [
            (self.steady, 1),
            (self.skip, self.outputs),
            (self.readout, self.outputs),
            (self.curves, 1),
        ]
        parts = range(1 + len(self.plan.effects))
        columns = [[Column(layer, k * width) for layer, width in wide] for k in parts]
        columns[0].append(Column(self.calendar, 0))
        return columns

    def loadings(self) -> list[Tensor]:
        """Views of the weights that give the loadings, ``(member, input, part, latent)``."""
        weights = (
            layer.weight.unflatten(-1, (-1, self.outputs)) for layer in (self.skip, self.readout)
        )
        return [weight[..., 1 : 1 + self.linear_dim] for weight in weights]

    def weight_priors(self) -> dict[str, TorchDistributionMixin]:
        """Priors under which each output varies by about half the outcome's one-step error."""
        scales = {
            f"{name}.weight": torch.full_like(layer.weight, 0.35 / layer.weight.shape[1] ** 0.5)
            for name, layer in self.named_children()
            if isinstance(layer, Dense) and layer.weight.numel()
        }
        scales["skip.weight"][:, 0] = 0.35
        scales.pop("stretch.weight", None)  # Nothing is stretched until the data say so.
        return {name: Normal(0, scale) for name, scale in scales.items()}

    def _steady_terms(self, batch: Batch, mean: Tensor) -> Tensor:
        plan = self.plan
        terms = [*batch.read(plan.steady).unbind(-1)]
        terms += [2 * (mean[..., k] - plan.centre[k]) for k in plan.following]
        return torch.stack(torch.broadcast_tensors(*terms), -1) if terms else batch.inputs[..., :0]

    def _log_stretches(self, batch: Batch) -> Tensor:
        if not self.plan.stretching:
            return batch.inputs.new_zeros(self.stretch.weight.shape[-1])
        sizes = batch.read(self.plan.stretching) * self.log_units
        return self.stretch(sizes, self.stretch.weight.tanh())

    def _noise(self, output: Tensor, log_stretch: Tensor | None, batch: Batch) -> Tensor:
        """``log_scale``, bounded but for the baseline's intercept, anchor and stretch."""
        if log_stretch is None:
            return bounded(output, self.plan.noise_range)
        column = 1 + self.linear_dim + self.predictors.index("log_scale")
        intercept = self.skip.weight[:, :1, column, None]
        varying = bounded(output - intercept, self.plan.noise_range)
        return varying + intercept + log_stretch + batch.spread.log()

    def _blocks(
        self, batch: Batch, linear: list, hidden: Tensor, bumps: Tensor, units: list[Tensor]
    ) -> list[list[Block]]:
        parts: list[list[Block]] = []
        for k, ((steady, inputs), unit) in enumerate(zip(linear, units, strict=True)):
            own = unit if k else unit * batch.spread[..., None] / self.spread
            parts.append([(steady, self.spread), (inputs, own), (hidden, own), (bumps, unit)])
        parts[0].append((self.calendar.basis(batch.period, batch.trend), units[0]))
        return parts

    def _run_heads(self, hidden: Tensor, basis: Tensor, latent: Tensor) -> Tensor:
        heads: nn.ModuleList = self.heads  # type: ignore[assignment]
        pieces = zip(heads, hidden.chunk(len(heads), -4), latent.chunk(len(heads), -4), strict=True)
        arms = torch.cat([head(history, u) for head, history, u in pieces], -4)
        return self.spread * (arms[..., 0] + ((arms[..., 1:] - arms[..., :1]) * basis).sum(-1))

    def _no_loadings(self, offset: Tensor) -> Tensor:
        return offset.new_zeros(*offset.shape[:-1], self.latent_dim)
