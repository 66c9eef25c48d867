"""The CDVAE's decoder: from a row's history to its offsets and loadings."""

from functools import partial

import torch
from pyro.distributions import Normal, TorchDistribution
from torch import Tensor, nn

from cdvae_pyro.models.architecture import Network
from cdvae_pyro.models.decoder import Decoded, Decoder, Theta
from cdvae_pyro.models.heads import Heads
from cdvae_pyro.models.layers import CalendarTerm, Column, Curves, Dense
from cdvae_pyro.models.members import PerMember
from cdvae_pyro.models.representations import representation
from cdvae_pyro.terms import Batch, Encoding


class NetworkDecoder(Decoder):
    """A linear map of the inputs plus a linear map of a learned representation of them.

    The offsets also get a curve in each continuous input, and the baseline's a calendar term. With
    the rest shrunk away this is a mixed-effects model, which is what it falls back to when data are
    few. Outputs are corrections to the batch's ``anchor``, in units of its ``spread``.

    ``predictors`` names the likelihood's further ones. Without ``heads``, η is linear in u.
    """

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
        self.spread, self.basis = encoding.outcome.spread, encoding.treatment.basis
        self.representation = hidden = representation(plan.hidden, encoding.inputs, members)
        self.linear, parts = heads is None, 1 + len(plan.centre)
        self.heads = heads and PerMember.built(heads, members, hidden.width, plan.latent_dim)
        self.linear_dim = plan.latent_dim if self.linear else 0
        self.outputs = outputs = 1 + self.linear_dim + len(predictors)
        self.skip = Dense(members, hidden.families, parts * outputs)
        self.readout = Dense(members, ["hidden"] * hidden.width, parts * outputs, gain=0.1)
        self.curves = Curves(members, plan.bumps, parts)
        self.calendar = CalendarTerm(members, encoding.calendar.periods, 1)
        self.unseen_shock = sum(column.layer.weight.shape[1] for column in self.last_layer()[0]) - 2

        # The intercepts are never shrunk, or the average effect would be pulled toward 0.
        offsets, further = range(0, parts * outputs, outputs), range(1 + self.linear_dim, outputs)
        self.skip.fix(0, [*offsets, *further])
        self.calendar.fix(-1, 0)
        with torch.no_grad():
            # With loadings of exactly 0 the guide would hear nothing, and u would never be used.
            constants = self.skip.weight[:, 0].view(members, parts, outputs)
            constants[..., 1 : 1 + self.linear_dim].normal_(std=0.2)

    def forward(self, batch: Batch, theta: Theta, state: Tensor | None) -> Decoded:
        inputs = batch.read(self.representation.reads)
        hidden, state = self.representation(inputs, state)
        baseline, *effects = (self.skip(inputs) + self.readout(hidden)).split(self.outputs, -1)
        bumps = self.curves.basis(batch.inputs)
        level_curve, *effect_curves = self.curves(bumps).unbind(-1)
        level = self.calendar.at(batch.period, batch.trend)[..., 0] + level_curve

        on_eta = torch.arange(self.outputs, device=inputs.device) <= self.linear_dim
        spreads = torch.where(on_eta[:, None, None], batch.spread[..., None, :, :], 1)
        baseline = baseline * spreads.movedim(-3, -1)
        baseline[..., 0] += batch.anchor + self.spread * level
        effects = [effect * torch.where(on_eta, self.spread, 1) for effect in effects]
        for effect, curve in zip(effects, effect_curves, strict=True):
            effect[..., 0] += self.spread * curve
        if "log_scale" in self.predictors:
            self._bound_noise(baseline, effects, batch)
        return Decoded(
            tuple(map(self._with_loadings, (baseline, *effects))),
            self.predictors,
            self.basis,
            self.plan.centre,
            batch.treatment,
            designs=partial(self._designs, batch, inputs, hidden, bumps),
            curve=None if self.linear else partial(self._run_heads, hidden),
            state=state,
        )

    def state_after(self, batch: Batch) -> Tensor | None:
        return self.representation.state_after(batch)

    def last_layer(self) -> list[list[Column]]:
        layers, parts = (self.skip, self.readout, self.curves), range(1 + len(self.plan.centre))
        columns = [
            list(map(Column, layers, (k * self.outputs, k * self.outputs, k))) for k in parts
        ]
        columns[0].append(Column(self.calendar, 0))
        return columns

    def weight_priors(self) -> dict[str, TorchDistribution]:
        """Priors under which each output varies by about half the outcome's one-step error."""
        scales = {
            f"{name}.weight": torch.full_like(layer.weight, 0.35 / layer.weight.shape[1] ** 0.5)
            for name, layer in self.named_children()
            if isinstance(layer, Dense) and layer.weight.numel()
        }
        scales["skip.weight"][:, 0] = 0.35
        return {name: Normal(0, scale) for name, scale in scales.items()}

    def _bound_noise(self, baseline: Tensor, effects: list[Tensor], batch: Batch) -> None:
        """Anchor ``log_scale`` and limit all of it but its intercept, in place."""

        def bounded(departure: Tensor) -> Tensor:
            return departure * (1 + (departure / self.plan.noise_range) ** 2).rsqrt()

        column = self.outputs - len(self.predictors) + self.predictors.index("log_scale")
        intercept = self.skip.weight[:, :1, column, None]
        departure = bounded(baseline[..., column] - intercept)
        baseline[..., column] = batch.spread.log() + intercept + departure
        for effect in effects:
            effect[..., column] = bounded(effect[..., column].clone())

    def _designs(self, batch: Batch, inputs: Tensor, hidden: Tensor, bumps: Tensor) -> list[Tensor]:
        def joined(*parts: Tensor) -> Tensor:
            return torch.cat([part.expand(len(hidden), -1, -1, -1) for part in parts], -1)

        effect = joined(inputs, hidden, bumps).mul_(self.spread)
        baseline = joined(effect, self.spread * self.calendar.basis(batch.period, batch.trend))
        network = inputs.shape[-1] + hidden.shape[-1]
        baseline[..., :network] *= batch.spread[..., None] / self.spread
        return [baseline, *[effect] * len(self.plan.centre)]

    def _run_heads(self, hidden: Tensor, basis: Tensor, latent: Tensor) -> Tensor:
        heads: nn.ModuleList = self.heads  # type: ignore[assignment]
        pieces = zip(heads, hidden.chunk(len(heads), -4), latent.chunk(len(heads), -4), strict=True)
        arms = torch.cat([head(history, u) for head, history, u in pieces], -4)
        return self.spread * (arms[..., 0] + ((arms[..., 1:] - arms[..., :1]) * basis).sum(-1))

    def _with_loadings(self, outputs: Tensor) -> Tensor:
        if self.linear:
            return outputs
        zeros = outputs.new_zeros(*outputs.shape[:-1], self.latent_dim)
        return torch.cat([outputs[..., :1], zeros, outputs[..., 1:]], -1)
