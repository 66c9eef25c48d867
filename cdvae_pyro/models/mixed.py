"""The mixed-effects model: the CDVAE's classical counterpart."""

import torch
from pyro.distributions import Normal
from pyro.distributions.torch_distribution import TorchDistributionMixin
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from cdvae_pyro.models.architecture import Linear
from cdvae_pyro.models.decoder import Decoded, Decoder, Theta
from cdvae_pyro.models.designs import Block, Designs
from cdvae_pyro.models.layers import Column, Dense
from cdvae_pyro.terms import Batch, Encoding


class MixedDecoder(Decoder):
    """What makes the program a generalised linear mixed model with correlated random effects.

    For each member and unit::

        u ~ N(0, I),   (a0, a2, a1) = L u
        η_t = β0 + a0 + γ1 y_t−1 + γ2 y_t−2 + β3 x_t + w_t (β4 + a2 + β1 y_t−1 + (β2 + a1) x_t)

    with normal priors on the fixed effects (sites ``baseline`` and ``effect``), on the lengths of
    L's rows (``scale``) and their directions (``correlation``), and on the likelihood's further
    predictors (``dispersion``). A unit's first outcome has no lag and may come from the middle of
    the process, so it has its own intercept, noise and multiple of a0 (``start``).

    Each arm, and each dose's line, has such a bracket. Interactions between treatments and a dose's
    bends have one coefficient each (``further``).

    A hurdle's two ``sides`` each have such random effects, and share one L: this ``side``'s rows.
    """

    def __init__(
        self,
        plan: Linear,
        encoding: Encoding,
        members: int,
        predictors: tuple[str, ...],
        side: int,
        sides: int,
    ) -> None:
        super().__init__()
        self.plan, self.predictors, self.outcome = plan, predictors, encoding.outcome
        self.spread, self.basis = encoding.outcome.spread, encoding.treatment.basis
        self.effects, terms = len(encoding.treatment.mains), len(encoding.treatment.terms)
        size = 1 + self.effects * len(plan.random)
        self.latent_dim, self.earlier = sides * size, side * size
        self.baseline = Dense(members, ["fixed"] * len(plan.baseline), 1)
        self.effect = Dense(members, ["fixed"] * len(plan.effect), self.effects)
        self.further = Dense(members, ["fixed"], terms - self.effects)
        self.further.fix(slice(None), slice(None), plan.priors.effect**2)
        self.baseline.fix(slice(None), slice(None), plan.priors.baseline**2)
        self.effect.fix(slice(None), slice(None), plan.priors.effect**2)
        self.scale = nn.Parameter(torch.full((members, size), 0.3))
        self.correlation = nn.Parameter(
            torch.zeros(members, size * (2 * self.earlier + size - 1) // 2)
        )
        self.dispersion = nn.Parameter(torch.zeros(members, len(predictors)))
        self.start = nn.Parameter(torch.zeros(members, 2))

    def forward(self, batch: Batch, theta: Theta, state: None, mean: None) -> Decoded:
        """Decode a batch, for coefficients of shape ``(..., member, 1, 1, size)``."""

        def linear(design: Tensor, weights: Tensor) -> Tensor:
            return torch.einsum("...ntf,...f->...nt", design, weights[..., 0, 0, :])

        plan = self.plan
        designs = [self.spread * batch.read(reads) for reads in (plan.baseline, plan.effect)]
        level = linear(designs[0], theta["baseline"])
        factor = self.cholesky(theta["scale"], theta["correlation"])
        start_loading, start_noise = theta["start"].unbind(-1)
        multiple = batch.spread / self.spread * (1 + 2 * start_loading * batch.first)
        further = []
        for i, name in enumerate(self.predictors):
            value = theta["dispersion"][..., i].expand_as(level)
            if name == "log_scale":
                value = value + batch.spread.log() + start_noise * batch.first
            further.append(value[..., None])
        random_level = multiple.expand_as(level)[..., None] * factor[..., 0, :]
        parts = [torch.cat([(batch.anchor + level)[..., None], random_level, *further], -1)]

        slopes, factors = batch.read(plan.random), factor[..., 0, 0, 1:, :]
        for fixed, random in zip(
            theta["effect"].chunk(self.effects, -1), factors.chunk(self.effects, -2), strict=True
        ):
            gain = linear(designs[1], fixed)[..., None]
            random_gain = torch.einsum("...ntj,...jk->...ntk", slopes, random)
            parts.append(torch.cat([gain, random_gain, *map(torch.zeros_like, further)], -1))
        blocks: list[list[Block]] = [[(x, 1.0)] for x in designs[:1] + designs[1:] * self.effects]
        for weight in theta["further"].unbind(-1) if "further" in theta else ():
            gain = (self.spread * weight).expand_as(level)[..., None]
            parts.append(pad(gain, (0, parts[0].shape[-1] - 1)))
            blocks.append([(designs[0][..., :1], 1.0)])
        terms = (0.0,) * (len(parts) - 1), tuple((k,) for k in range(len(parts) - 1))
        linear_in = Designs(lambda: blocks, batch.present.shape, theta.get("layer"))
        return Decoded(
            tuple(parts), self.predictors, self.basis, *terms, batch.treatment, linear_in
        )

    def priors(self) -> dict[str, TorchDistributionMixin]:
        own = self.plan.priors
        scales = {"baseline": own.baseline, "effect": own.effect, "scale": own.random}
        scales |= {"further": own.effect, "correlation": 1.0, "dispersion": 1.5, "start": 1.0}
        return {
            name: Normal(value.new_zeros(value.shape[-1]), scales[name], False).to_event(1)
            for name, value in self.estimates().items()
        }

    def estimates(self) -> Theta:
        layers = {"baseline": self.baseline, "effect": self.effect, "further": self.further}
        values = {name: layer.weight.mT.flatten(1) for name, layer in layers.items()}
        values |= self.named_parameters(recurse=False)
        return {name: value[:, None, None] for name, value in values.items() if value.numel()}

    def last_layer(self) -> list[list[Column]]:
        layers = self.baseline, self.effect, self.further
        return [[Column(layer, k)] for layer in layers for k in range(layer.weight.shape[-1])]

    def cholesky(self, scale: Tensor, correlation: Tensor) -> Tensor:
        """L, ``(..., term, latent)`` on the scale of η, from the values of those two sites."""
        size, width = scale.shape[-1], self.latent_dim
        rows, columns = torch.tril_indices(size, width, self.earlier - 1, device=scale.device)
        identity = torch.eye(width).to(scale)[self.earlier :][:size].flatten()
        identity = identity.expand(*scale.shape[:-1], -1)
        directions = identity.index_copy(-1, rows * width + columns, correlation)
        unit_rows = normalize(directions.unflatten(-1, (size, width)), dim=-1)
        return self.spread * scale[..., None] * unit_rows
