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
        self.spread, self.basis = encoding.outcome.spread, encoding.treatment.basis
        self.representation = hidden = representation(plan.hidden, encoding.inputs, members)
        self.follows = bool(plan.following)
        self.linear, parts = heads is None, 1 + len(plan.centre)
        self.heads = heads and PerMember.built(heads, members, hidden.width, plan.latent_dim)
        self.linear_dim = plan.latent_dim if self.linear else 0
        self.outputs = outputs = 1 + self.linear_dim + len(predictors)
        self.skip = Dense(members, hidden.families, parts * outputs)
        self.readout = Dense(members, ["hidden"] * hidden.width, parts * outputs, gain=0.1)
        self.curves = Curves(members, plan.bumps, parts)
        self.calendar = CalendarTerm(members, encoding.calendar.periods, 1)
        self.stretch = Dense(members, list(map(str, plan.stretching)), parts * outputs)
        self.steady = Dense(members, ["steady"] * (len(plan.steady) + len(plan.following)), parts)
        self.register_buffer("log_units", encoding.inputs.scale[[*plan.stretching]], False)
        self.unseen_shock = sum(column.layer.weight.shape[1] for column in self.last_layer()[0]) - 2

        # Intercepts are never shrunk, or the average effect would be pulled toward 0. Nor is the
        # propensity's term in the baseline, which in effect centres the treatment on it.
        self.skip.fix(0, slice(1 + self.linear_dim, outputs))
        self.steady.fix(slice(1), slice(None))
        self.steady.fix(slice(None), 0)
        self.calendar.fix(-1, 0)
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
        linear = [[steady, inputs], *[clipped] * len(plan.centre)]
        smooth = list(self.curves(bumps).unbind(-1))
        smooth[0] = smooth[0] + self.calendar.at(batch.period, batch.trend)[..., 0]

        logs = self._log_stretches(batch).split(self.outputs, -1)
        on_eta = torch.arange(self.outputs, device=inputs.device) <= self.linear_dim
        # The baseline's network speaks in each row's own spread, which is wider in a first one.
        wider = torch.where(on_eta[:, None, None], batch.spread[..., None, :, :] / self.spread, 1)
        parts, units = [], []
        for k, (own, read) in enumerate(linear):
            stretch = (logs[k] * on_eta).exp() * torch.where(on_eta, self.spread, 1)
            part = deep[k] + self.skip(read, self.skip.weight.chunk(len(linear), -1)[k])
            part = part * (stretch if k else stretch * wider.movedim(-3, -1))
            fixed = self.steady(own, self.steady.weight[..., k, None])[..., 0]
            part[..., 0] += stretch[..., 0] * smooth[k] + self.spread * fixed
            parts.append(part)
            units.append(stretch[..., :1])
        parts[0][..., 0] += batch.anchor
        if "log_scale" in self.predictors:
            self._bound_noise(parts, logs[0], batch)
        return Decoded(
            tuple(map(self._with_loadings, parts)),
            self.predictors,
            self.basis,
            plan.centre,
            batch.treatment,
            designs=partial(self._designs, batch, linear, hidden, bumps, units),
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
        parts = range(1 + len(self.plan.centre))
        columns = [[Column(layer, k * width) for layer, width in wide] for k in parts]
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

    def _bound_noise(self, parts: list[Tensor], log_stretch: Tensor, batch: Batch) -> None:
        """Anchor ``log_scale`` and limit all of it but its intercept, in place."""

        def bounded(departure: Tensor) -> Tensor:
            return departure * (1 + (departure / self.plan.noise_range) ** 2).rsqrt()

        column = self.outputs - len(self.predictors) + self.predictors.index("log_scale")
        (baseline, *effects), intercept = parts, self.skip.weight[:, :1, column, None]
        departure = bounded(baseline[..., column] - intercept)
        baseline[..., column] = (
            batch.spread.log() + log_stretch[..., column] + intercept + departure
        )
        for effect in effects:
            effect[..., column] = bounded(effect[..., column].clone())

    def _designs(
        self, batch: Batch, linear: list, hidden: Tensor, bumps: Tensor, units: list[Tensor]
    ) -> list[Tensor]:
        calendar, designs = self.calendar.basis(batch.period, batch.trend), []
        for k, (steady, inputs) in enumerate(linear):
            parts = [self.spread * steady, inputs, hidden, bumps] + [calendar] * (k == 0)
            designs.append(torch.cat([part.expand(len(hidden), -1, -1, -1) for part in parts], -1))
            designs[k][..., steady.shape[-1] :] *= units[k]
        network = designs[0][..., steady.shape[-1] :][..., : inputs.shape[-1] + hidden.shape[-1]]
        network *= batch.spread[..., None] / self.spread
        return designs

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
