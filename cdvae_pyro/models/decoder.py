"""The CDVAE's network: from a row's history to both arms' offsets and loadings."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn

from cdvae_pyro.data.tensors.batch import Batch
from cdvae_pyro.data.tensors.encoding import Encoding
from cdvae_pyro.models.heads import Decoded, Heads
from cdvae_pyro.models.layers import CalendarTerm, Column, Curves, Dense
from cdvae_pyro.models.members import PerMember
from cdvae_pyro.models.representations import Perceptron, Recurrence, latest_inputs

WIDTHS = (32, 24)
#: With more continuous inputs than this, none has a curve of its own.
MOST_CURVES = 40
#: How far the history, or the treatment, may move the log of the noise's scale. Unbounded, it
#: would run to zero on rows that repeat their last outcome, and these would decide everything.
NOISE_RANGE = 1.5


def _bounded(departure: Tensor) -> Tensor:
    return departure * (1 + (departure / NOISE_RANGE) ** 2).rsqrt()


class Decoder(nn.Module):
    """A linear map of the inputs plus a linear map of a learned representation of them.

    The offsets also get a curve in each continuous input, and the baseline's a calendar term. With
    the rest shrunk away this is a mixed-effects model, which is what it falls back to when data are
    few. Outputs are corrections to the batch's ``anchor``, in units of its ``spread``.

    Parameters
    ----------
    predictors
        The names of the likelihood's further predictors.
    heads
        Heads that are not linear in u, or None for linear ones.
    recurrent
        Whether an LSTM reads the whole history, in place of a window.
    """

    reads: Tensor

    def __init__(
        self,
        encoding: Encoding,
        members: int,
        latent_dim: int,
        predictors: tuple[str, ...],
        heads: Heads | None,
        *,
        recurrent: bool,
    ) -> None:
        super().__init__()
        features = encoding.features
        reads = [i for i, family in enumerate(features.families) if family != "record"]
        reads = latest_inputs(features) if recurrent else reads
        families = [features.families[i] for i in reads]
        self.register_buffer("reads", torch.tensor(reads), persistent=False)
        self.latent_dim, self.predictors = latent_dim, predictors
        self.spread, self.centre = encoding.outcome.spread, encoding.treated_share

        self.representation: Recurrence | Perceptron = (
            Recurrence(members, len(reads)) if recurrent else Perceptron(members, families, WIDTHS)
        )
        width = self.representation.width
        self.heads = None if heads is None else PerMember.built(heads, members, width, latent_dim)
        self.linear_dim = latent_dim if heads is None else 0
        self.outputs = outputs = 1 + self.linear_dim + len(predictors)
        self.skip = Dense(members, families, 2 * outputs)
        self.readout = Dense(members, ["hidden"] * width, 2 * outputs, gain=0.1)
        curved = features.continuous if len(features.continuous) <= MOST_CURVES else ()
        self.curves = Curves(members, curved, 2)
        self.calendar = CalendarTerm(members, encoding.calendar.periods)

        # The intercepts are never shrunk: the average effect must not be pulled toward 0.
        self.skip.flat[0, [0, outputs, *range(1 + self.linear_dim, outputs)]] = True
        with torch.no_grad():
            # With loadings of exactly 0 the guide would hear nothing, and u would never be used.
            constants = self.skip.weight[:, 0].view(members, 2, outputs)
            constants[..., 1 : 1 + self.linear_dim].normal_(std=0.2)

    def forward(self, batch: Batch, state: Tensor | None = None) -> Decoded:
        """Decode a batch."""
        inputs = self._inputs(batch)
        hidden, state = self.representation(inputs, state)
        baseline, effect = (self.skip(inputs) + self.readout(hidden)).chunk(2, -1)
        bumps = self.curves.basis(batch.inputs)
        level_curve, effect_curve = self.curves(bumps).unbind(-1)
        level = self.calendar.at(batch.period, batch.trend) + level_curve

        on_eta = torch.arange(self.outputs, device=inputs.device) <= self.linear_dim
        baseline = baseline * torch.where(on_eta[:, None, None], batch.spread, 1).permute(1, 2, 0)
        baseline[..., 0] += batch.anchor + batch.log_exposure + self.spread * level
        effect = effect * torch.where(on_eta, self.spread, 1)
        effect[..., 0] += self.spread * effect_curve
        if "log_scale" in self.predictors:
            self._bound_noise(baseline, effect, batch)
        if self.heads is not None:
            baseline, effect = self._without_loadings(baseline), self._without_loadings(effect)
        return Decoded(
            baseline,
            effect,
            self.centre,
            self.predictors,
            batch.treatment,
            basis=partial(self._basis, batch, inputs, hidden, bumps),
            curve=None if self.heads is None else partial(self._run_heads, hidden),
            state=state,
        )

    def state_after(self, batch: Batch) -> Tensor | None:
        """A recurrent history's state after each unit's last row."""
        return self.representation.state_after(self._inputs(batch), batch)

    def last_layer(self) -> tuple[list[Column], list[Column]]:
        """The weights that the offsets of the baseline and of the effect are linear in."""
        layers = (self.skip, self.readout, self.curves)
        baseline = [Column(layer, 0) for layer in (*layers, self.calendar)]
        return baseline, list(map(Column, layers, (self.outputs, self.outputs, 1)))

    def _inputs(self, batch: Batch) -> Tensor:
        return batch.inputs.flatten(0, 1).index_select(1, self.reads).unflatten(0, batch.shape)

    def _bound_noise(self, baseline: Tensor, effect: Tensor, batch: Batch) -> None:
        """Anchor ``log_scale`` and limit all of it but its intercept, in place."""
        column = self.outputs - len(self.predictors) + self.predictors.index("log_scale")
        intercept = self.skip.weight[:, :1, column, None]
        departure = _bounded(baseline[..., column] - intercept)
        baseline[..., column] = batch.spread.log() + intercept + departure
        effect[..., column] = _bounded(effect[..., column].clone())

    def _basis(
        self, batch: Batch, inputs: Tensor, hidden: Tensor, bumps: Tensor
    ) -> tuple[Tensor, Tensor]:
        """What the weights of :meth:`last_layer` multiply."""

        def joined(*parts: Tensor) -> Tensor:
            return torch.cat([part.expand(len(hidden), -1, -1, -1) for part in parts], -1)

        effect = joined(inputs, hidden, bumps).mul_(self.spread)
        baseline = joined(effect, self.spread * self.calendar.basis(batch.period, batch.trend))
        network = inputs.shape[-1] + hidden.shape[-1]
        baseline[..., :network] *= batch.spread[..., None] / self.spread
        return baseline, effect

    def _run_heads(self, hidden: Tensor, treatment: Tensor, latent: Tensor) -> Tensor:
        assert self.heads is not None
        members = zip(self.heads, hidden, latent.chunk(len(self.heads), -4), strict=True)
        arms = torch.cat([head(history, u) for head, history, u in members], -4)
        return self.spread * torch.lerp(arms[..., 0], arms[..., 1], treatment)

    def _without_loadings(self, outputs: Tensor) -> Tensor:
        zeros = outputs.new_zeros(*outputs.shape[:-1], self.latent_dim)
        return torch.cat([outputs[..., :1], zeros, outputs[..., 1:]], -1)
