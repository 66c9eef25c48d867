"""How a unit's adjustment variables behave over time: fixed, or drifting."""

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor, nn
from torch.nn.functional import pad

from cdvae_pyro.errors import SettingError
from cdvae_pyro.models.priors import Prior


class Latent(nn.Module):
    """Base class of the ways in which u may behave over time."""

    drifts = False

    def build(self, latent_dim: int) -> None:
        """Create parameters, as for a single model."""

    def decay(self, elapsed: Tensor) -> Tensor | None:
        """Each row's correlation of u with the row before, ``(member, unit, time, latent)``."""
        return None

    def distribution(self, prior: Prior, elapsed: Tensor) -> TorchDistribution:
        """The distribution of the site ``u``."""
        raise NotImplementedError

    def by_row(self, value: Tensor) -> Tensor:
        """A value of the site ``u`` as ``(member, unit, time or 1, latent)``."""
        return value

    def after(self, latent: Tensor) -> Tensor:
        """One member's u a typical step later. If it moves, that is a site."""
        return latent


class Static(Latent):
    """Each unit has one u. The site ``u`` is ``(member, unit, 1, latent)``."""

    def distribution(self, prior: Prior, elapsed: Tensor) -> TorchDistribution:
        return prior.distribution()


class Drifting(Latent):
    """u_t is a stationary autoregression. The site ``u`` is ``(member, unit, 1, time, latent)``.

    Each dimension learns its persistence ρ per typical step, and a gap of Δ steps has correlation
    ρ^Δ. At ρ = 1 this is the static model.

    Parameters
    ----------
    persistence : (float, float)
        The range over which the dimensions' ρ start.
    """

    drifts = True
    #: The range of −log ρ. The floor keeps the density proper. The ceiling, ρ = 0.6, keeps a
    #: dimension from turning into noise, which would pass for an effect that changes in each row.
    RATES = (1e-4, 0.52)
    rates: Tensor

    def __init__(self, persistence: tuple[float, float] = (0.99, 0.9)) -> None:
        super().__init__()
        if not all(0.6 <= value < 1 for value in persistence):
            raise SettingError(f"persistence must lie from 0.6 to below 1, not {persistence}.")
        self.persistence = persistence

    def extra_repr(self) -> str:
        return f"persistence={self.persistence}"

    def build(self, latent_dim: int) -> None:
        self.register_buffer("rates", torch.tensor(self.RATES))  # saved with the parameters
        slow, fast = (-torch.tensor(self.persistence).log() / self.rates[1]).logit().tolist()
        # Stored at a third of its size, so that it moves as quickly as the weights do.
        self.speed = nn.Parameter(torch.linspace(slow, fast, latent_dim) / 3)

    @property
    def rate(self) -> Tensor:
        """−log ρ."""
        return self.rates[0] + self.rates[1] * (3 * self.speed).sigmoid()

    def decay(self, elapsed: Tensor) -> Tensor:
        # Nothing precedes the first row, so its u is a fresh draw from the stationary law.
        decay = (-self.rate * elapsed[..., 1:, None]).exp().clamp(max=1 - 1e-6)
        return pad(decay, (0, 0, 1, 0))

    def distribution(self, prior: Prior, elapsed: Tensor) -> TorchDistribution:
        return Autoregression(self.decay(elapsed).unsqueeze(-3))

    def by_row(self, value: Tensor) -> Tensor:
        return value.squeeze(-3)

    def after(self, latent: Tensor) -> Tensor:
        rho = (-self.rate).exp()
        return pyro.sample("u", dist.Normal(rho * latent, (1 - rho**2).sqrt(), False))


class Autoregression(TorchDistribution):
    """u_t = ρ_t u_t−1 + √(1 − ρ_t²) ε_t, for ``decay`` ρ of shape ``(..., time, latent)``."""

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    support = constraints.independent(constraints.real, 2)
    has_rsample = True

    def __init__(self, decay: Tensor) -> None:
        self.decay, self.step_scale = decay, ((1 - decay) * (1 + decay)).sqrt()
        super().__init__(decay.shape[:-2], decay.shape[-2:], validate_args=False)

    def path(self, noise: Tensor) -> Tensor:
        """The path that these standard normal innovations produce."""
        steps = list((self.step_scale * noise).unbind(-2))
        for t, decay in enumerate(self.decay.unbind(-2)[1:], start=1):
            steps[t] = torch.addcmul(steps[t], decay, steps[t - 1])
        return torch.stack(steps, -2)

    def rsample(self, sample_shape: torch.Size | tuple[int, ...] = ()) -> Tensor:  # type: ignore[override]
        return self.path(self.decay.new_empty(self._extended_shape(sample_shape)).normal_())

    def log_prob(self, value: Tensor) -> Tensor:
        expected = self.decay * pad(value[..., :-1, :], (0, 0, 1, 0))
        steps = dist.Normal(expected, self.step_scale, validate_args=False)
        return steps.log_prob(value).sum((-2, -1))


LATENTS: dict[str, type[Latent]] = {"static": Static, "drifting": Drifting}
