"""The mixed-effects model: the CDVAE's classical counterpart."""

from __future__ import annotations

from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from cdvae_pyro.data.tensors.batch import Batch
from cdvae_pyro.data.tensors.encoding import Encoding
from cdvae_pyro.errors import SettingError
from cdvae_pyro.likelihoods import Likelihood
from cdvae_pyro.models.heads import Decoded
from cdvae_pyro.models.latent import Static
from cdvae_pyro.models.layers import Column, Dense
from cdvae_pyro.models.outcome import OutcomeModel
from cdvae_pyro.models.priors import StandardNormal

#: Inputs that stand in for the lags which a unit's first two outcomes lack.
START_TERMS = ("no earlier outcome", "one earlier outcome", "only earlier outcome")


@dataclass(frozen=True)
class Priors:
    """Standard deviations of the mixed model's zero-mean normal priors.

    Each is in typical one-step errors of the outcome per standard deviation of the term. The
    intercept and the first lag are centred on a pooled autoregression of the outcome.

    Attributes
    ----------
    baseline
        Of the intercept and the coefficients of lags and covariates.
    effect
        Of the treatment's coefficient and its interactions.
    random
        Of each random effect's standard deviation, whose prior is thus half-normal.
    """

    baseline: float = 5.0
    effect: float = 5.0
    random: float = 2.0

    def __post_init__(self) -> None:
        if not all(0 < value < float("inf") for value in vars(self).values()):
            raise SettingError(f"Every prior scale must be positive and finite: {self}.")


class MixedModel(OutcomeModel):
    """A generalised linear mixed model with correlated random effects.

    For each member and unit::

        u ~ N(0, I),   (a0, a2, a1) = L u
        η_t = β0 + a0 + γ1 y_t−1 + γ2 y_t−2 + β3 x_t + w_t (β4 + a2 + β1 y_t−1 + (β2 + a1) x_t)
        y_t ~ likelihood(η_t)

    with normal priors on the fixed effects (sites ``baseline`` and ``effect``), on the lengths of
    L's rows (``scale``) and their directions (``correlation``), and on the likelihood's further
    predictors (``dispersion``). A unit's first outcome has no lag and may come from the middle of
    the process, so it has its own intercept, noise and multiple of a0 (``start``).

    Parameters
    ----------
    slopes
        The positions among the inputs of the covariates that have an a1.
    """

    def forward(self, batch: Batch) -> Tensor:
        """Sample the coefficients and ``u``, and observe ``y``."""
        with self.plates(member=self.members):
            coefficients = {name: pyro.sample(name, p) for name, p in self.site_priors().items()}
            arm = self._linear(batch, coefficients).observed
            with self.plates(unit=batch.shape[0]):
                u = pyro.sample("u", self.prior.distribution())
                return self.observe(batch, arm, u)

    def __init__(
        self,
        encoding: Encoding,
        members: int,
        likelihood: Likelihood,
        slopes: list[int],
        priors: Priors,
    ) -> None:
        super().__init__(members, 2 + len(slopes), likelihood, StandardNormal(), Static())
        features, size = encoding.features, self.latent_dim
        named = {
            name: i for i, name in enumerate(features.names) if features.families[i] != "covariates"
        }
        shared = features.positions("constant", "covariates")
        lags = features.positions("outcomes")
        self.baseline_terms = shared + lags + [named[n] for n in START_TERMS if n in named]
        self.effect_terms = shared + lags[:1]
        self.random_terms = [0, *slopes]
        self.priors, self.spread = priors, encoding.outcome.spread

        self.baseline = Dense(members, ["fixed"] * len(self.baseline_terms), 1)
        self.effect = Dense(members, ["fixed"] * len(self.effect_terms), 1)
        self.baseline.prior_variance = priors.baseline**2
        self.effect.prior_variance = priors.effect**2
        self.scale = nn.Parameter(torch.full((members, size), 0.3))
        self.correlation = nn.Parameter(torch.zeros(members, size * (size - 1) // 2))
        self.dispersion = nn.Parameter(torch.zeros(members, len(likelihood.predictors)))
        self.start = nn.Parameter(torch.zeros(members, 2))

    def site_priors(self) -> dict[str, dist.TorchDistribution]:
        """The prior of each site that all units share."""
        scales = {
            "baseline": self.priors.baseline,
            "effect": self.priors.effect,
            "scale": self.priors.random,
            "correlation": 1.0,
            "dispersion": 1.5,
            "start": 1.0,
        }
        return {
            name: dist.Normal(value.new_zeros(value.shape[-1]), scales[name], False).to_event(1)
            for name, value in self.point_estimates().items()
        }

    def point_estimates(self) -> dict[str, Tensor]:
        values = {
            "baseline": self.baseline.weight[..., 0],
            "effect": self.effect.weight[..., 0],
            "scale": self.scale,
            "correlation": self.correlation,
            "dispersion": self.dispersion,
            "start": self.start,
        }
        return {name: value[:, None, None] for name, value in values.items() if value.numel()}

    def last_layer(self) -> tuple[list[Column], list[Column]]:
        return [Column(self.baseline, 0)], [Column(self.effect, 0)]

    def cholesky(self, scale: Tensor, correlation: Tensor) -> Tensor:
        """L, ``(..., latent, latent)`` on the scale of η, from the values of those two sites."""
        size = self.latent_dim
        rows, columns = torch.tril_indices(size, size, -1, device=scale.device)
        identity = torch.eye(size, device=scale.device).flatten().expand(*scale.shape[:-1], -1)
        directions = identity.index_copy(-1, rows * size + columns, correlation)
        unit_rows = normalize(directions.unflatten(-1, (size, size)), dim=-1)
        return self.spread * scale[..., None] * unit_rows

    @torch.no_grad()
    def draw_parameters(self) -> None:
        super().draw_parameters()
        priors = self.site_priors()
        for name, value in self.point_estimates().items():
            value.copy_(priors[name].sample(value.shape[:-1]))

    def _decode(self, batch: Batch, state: Tensor | None) -> Decoded:
        return self._linear(batch, self.point_estimates())

    def _linear(self, batch: Batch, coefficients: dict[str, Tensor]) -> Decoded:
        """Both arms, for coefficients of shape ``(..., member, 1, 1, size)``."""
        designs = [
            self.spread * batch.inputs[..., t] for t in (self.baseline_terms, self.effect_terms)
        ]
        level, gain = (
            torch.einsum("ntf,...f->...nt", design, coefficients[name][..., 0, 0, :])
            for design, name in zip(designs, ("baseline", "effect"), strict=True)
        )
        factor = self.cholesky(coefficients["scale"], coefficients["correlation"])
        slopes = batch.inputs[..., self.random_terms]
        random_gain = torch.einsum("ntj,...jk->...ntk", slopes, factor[..., 0, 0, 1:, :])
        start_loading, start_noise = coefficients["start"].unbind(-1)
        multiple = batch.spread / self.spread * (1 + 2 * start_loading * batch.first)

        further = []
        for i, name in enumerate(self.likelihood.predictors):
            value = coefficients["dispersion"][..., i].expand_as(level)
            if name == "log_scale":
                value = value + batch.spread.log() + start_noise * batch.first
            further.append(value[..., None])
        offset = batch.anchor + batch.log_exposure + level
        random_level = multiple[..., None] * factor[..., 0, :]
        return Decoded(
            baseline=torch.cat([offset[..., None], random_level, *further], -1),
            effect=torch.cat([gain[..., None], random_gain, *map(torch.zeros_like, further)], -1),
            centre=0.0,
            names=self.likelihood.predictors,
            treatment=batch.treatment,
            basis=lambda: (designs[0][None], designs[1][None]),
        )
