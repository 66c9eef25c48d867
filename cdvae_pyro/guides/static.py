"""The posterior of a fixed u: the prior times every row's message."""

import math
from functools import cached_property

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

from cdvae_pyro.guides.messages import Messages
from cdvae_pyro.models.priors import Components


class StaticPosterior(TorchDistribution):
    """A normal with precision Σ₀⁻¹ + Σ_t c_t b_t b_tᵀ, or a mixture of them under a mixture prior.

    A draw from a mixture is reparameterised within its component only. That leaves the ELBO's
    gradient unbiased wherever this is the exact posterior, since the integrand is then constant.

    Parameters
    ----------
    loadings : ``(member, unit, time, latent)``
    messages : each ``(member, unit, time)``
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, prior: Components, loadings: Tensor, messages: Messages) -> None:
        # One layout throughout: products of mixed ones are several times slower, also backward.
        across = loadings.mT.unsqueeze(-3).to(torch.float64, memory_format=torch.contiguous_format)
        self._dtype, self._across = loadings.dtype, across
        weights, shifts = (part.double()[..., None, None, :] for part in messages)
        precision = (across * weights) @ across.mT
        precision = precision + torch.diag_embed(1 / prior.variance)
        self._factor = torch.linalg.cholesky_ex(precision).L

        # The natural means of the data and of each component, whitened by the factor.
        pull = (prior.means / prior.variance[..., None, :]).mT.double()
        natural = (across * shifts).sum(-1, keepdim=True)
        natural = torch.cat([natural, pull.expand(*natural.shape[:-1], -1)], -1)
        whitened = torch.linalg.solve_triangular(self._factor, natural, upper=False)
        data, own = whitened[..., :1], whitened[..., 1:]
        self._centres = data + own
        fit = (own * (data + own / 2) - pull * prior.means.mT / 2).sum(-2)
        self._logits = (prior.logits + fit).log_softmax(-1)
        super().__init__(precision.shape[:-2], precision.shape[-1:], validate_args=False)

    def rsample(self, sample_shape: torch.Size | tuple[int, ...] = ()) -> Tensor:  # type: ignore[override]
        shape = self._extended_shape(sample_shape)
        centre = self._centres
        if centre.shape[-1] > 1:
            gumbel = -centre.new_empty(*shape[:-1], centre.shape[-1]).exponential_().log()
            choice = (self._logits + gumbel).argmax(-1)[..., None, None].expand(*shape, 1)
            centre = centre.expand(*shape, -1).gather(-1, choice)
        return self._coloured(centre + centre.new_empty(*shape, 1).normal_())[..., 0].to(
            self._dtype
        )

    def at(self, noise: Tensor) -> Tensor:
        """The draw from the first component that this standard normal noise produces."""
        return self._coloured(self._centres[..., :1] + noise[..., None])[..., 0].to(self._dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        distance = (self._factor.mT @ value.double()[..., None] - self._centres).square().sum(-2)
        volume = self._factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        constant = self.event_shape[0] * math.log(2 * math.pi) / 2
        return ((self._logits - distance / 2).logsumexp(-1) + volume - constant).to(self._dtype)

    @property
    def mean(self) -> Tensor:
        return self._moments[0].to(self._dtype)

    @property
    def covariance_matrix(self) -> Tensor:
        """``(member, unit, 1, latent, latent)``."""
        return self._moments[1].to(self._dtype)

    @property
    def variance(self) -> Tensor:
        return self.covariance_matrix.diagonal(dim1=-2, dim2=-1)

    def marginals(self) -> tuple[Tensor, Tensor]:
        """The mean and variance of loadings · u in each row."""
        (mean, covariance), across = self._moments, self._across
        variance = ((covariance @ across) * across).sum(-2)
        return (mean[..., None] * across).sum(-2)[..., 0, :], variance[..., 0, :].clamp(min=0)

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        means, weights = self._coloured(self._centres), self._logits.exp()[..., None, :]
        mean = (weights * means).sum(-1, keepdim=True)
        root = self._coloured(torch.eye(self.event_shape[0]).to(mean))
        return mean[..., 0], root @ root.mT + (weights * (means - mean)) @ (means - mean).mT

    def _coloured(self, whitened: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self._factor.mT, whitened, upper=True)
