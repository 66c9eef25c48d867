"""The mixed model's exact posterior, by the No-U-Turn Sampler."""

from __future__ import annotations

import warnings

import numpy as np
import torch
from pyro.infer import MCMC, NUTS
from pyro.ops.stats import split_gelman_rubin
from torch import Tensor, nn
from torch.func import functional_call

from cdvae_pyro.data.tensors.batch import Batch
from cdvae_pyro.data.tensors.records import Records
from cdvae_pyro.errors import LimitError
from cdvae_pyro.guides.evidence import FINAL_PASSES
from cdvae_pyro.guides.messages import Evidence, Messages
from cdvae_pyro.guides.static import StaticPosterior
from cdvae_pyro.inference.ensemble import Ensemble
from cdvae_pyro.models.mixed import MixedModel

WARMUP, SAMPLES = 150, 400
MOST_ROWS = 100_000
#: The prior scale of a likelihood's own parameters, about the values they start from.
PARAMETER_SCALE = 2.0


class LogJoint(nn.Module):
    """log p(y, u, θ), with u written as its approximate posterior mean plus scaled noise.

    In those coordinates u is nearly independent of θ, so there is no funnel; the Jacobian keeps
    the target exact. For a normal outcome the approximation is exact too, and u drops out.
    """

    def __init__(self, model: MixedModel, batches: list[Batch], start: dict[str, Tensor]) -> None:
        super().__init__()
        self.model, self.batches, self.start = model, batches, start
        # Each row's expansion about η, fixed at the variational fit's.
        self.expansions: list[Messages | None] = []
        with torch.no_grad():
            for batch in batches:
                arm = model.decode(batch).observed
                evidence = Evidence.of(model.likelihood, batch, arm)
                if evidence.exact() is not None:
                    self.expansions.append(None)
                    continue
                prior = model.prior.components()
                fitted = evidence.fitted(
                    lambda m, p=prior, b=arm.loadings: StaticPosterior(p, b, m).marginals(),  # type: ignore[misc]
                    FINAL_PASSES,
                )
                self.expansions.append(
                    fitted._replace(shift=fitted.shift + fitted.precision * arm.offset)
                )

    @property
    def noise_sizes(self) -> list[int]:
        """How many coordinates each batch's u takes."""
        pairs = zip(self.batches, self.expansions, strict=True)
        return [0 if e is None else batch.shape[0] * self.model.latent_dim for batch, e in pairs]

    def forward(self, noise: Tensor) -> Tensor:
        model, values = self.model, self.model.point_estimates()
        total = sum(
            prior.log_prob(values[name]).sum() for name, prior in model.site_priors().items()
        )
        for name, value in model.likelihood.named_parameters():
            total = total - (((value - self.start[name]) / PARAMETER_SCALE) ** 2).sum() / 2
        parts = zip(self.batches, self.expansions, noise.split(self.noise_sizes), strict=True)
        for batch, expansion, part in parts:
            arm = model.decode(batch).observed
            evidence = Evidence.of(model.likelihood, batch, arm)
            messages = evidence.exact()
            if expansion is not None:
                messages = expansion._replace(
                    shift=expansion.shift - expansion.precision * arm.offset
                )
            assert messages is not None
            posterior = StaticPosterior(model.prior.components(), arm.loadings, messages)
            shape = (1, batch.shape[0], 1, model.latent_dim)
            u = posterior.at(part.view(shape) if len(part) else torch.zeros(shape))
            rows = evidence.log_density((arm.loadings * u).sum(-1).double())
            latent = model.prior.distribution().log_prob(u) - posterior.log_prob(u)
            total = total + torch.where(batch.observed, rows, 0).sum() + latent.double().sum()
        return total - (noise.double() ** 2).sum() / 2


def check_size(records: Records) -> None:
    """Refuse a panel that would take NUTS hours."""
    if len(records.panel) > MOST_ROWS:
        raise LimitError(
            f"NUTS takes at most {MOST_ROWS:,} rows and this panel has {len(records.panel):,}. "
            "Use the default method, or take some units with panel.select()."
        )


def sample(fitted: Ensemble, samples: Ensemble, records: Records, progress: bool) -> None:
    """Run one chain from the variational fit, and write each draw into a member of ``samples``."""
    model, fresh = fitted.views()[0].model, samples.model
    assert isinstance(model, MixedModel)
    batches = [records.batch(units) for units in records.chunks(MOST_ROWS)]
    start = {name: value[:1].detach() for name, value in fresh.likelihood.named_parameters()}
    joint = LogJoint(model, batches, start)
    shapes = {name: value.shape for name, value in joint.named_parameters()}
    sizes = [shape.numel() for shape in shapes.values()]

    def energy(theta: Tensor, noise: Tensor) -> Tensor:
        parts = zip(shapes.items(), theta.split(sizes), strict=True)
        return -functional_call(
            joint, {name: part.view(shape) for (name, shape), part in parts}, (noise,)
        )

    # The chain runs in coordinates whitened by the curvature at the fit, and so needs no more.
    centre, rest = (
        nn.utils.parameters_to_vector(joint.parameters()),
        torch.zeros(sum(joint.noise_sizes)),
    )
    curvature = torch.autograd.functional.hessian(lambda theta: energy(theta, rest), centre)
    strengths, axes = torch.linalg.eigh(curvature.double())
    root = (axes / strengths.abs().clamp(min=1.0).sqrt()).float()
    size = len(centre)
    kernel = NUTS(
        potential_fn=lambda at: energy(centre + root @ at["z"][:size], at["z"][size:]).float(),
        step_size=0.3,
        adapt_mass_matrix=False,
        max_tree_depth=6,
    )
    initial = {"z": torch.cat([torch.zeros(size), torch.randn_like(rest)])}
    chain = MCMC(kernel, SAMPLES, WARMUP, initial, disable_progbar=not progress)
    chain.run()
    draws = centre + chain.get_samples()["z"][:, :size] @ root.T

    with torch.no_grad():
        for target, part in zip(fresh.parameters(), draws.split(sizes, -1), strict=True):
            target.copy_(part.view_as(target))
        for target, source in zip(
            samples.propensity.parameters(), fitted.propensity.parameters(), strict=True
        ):
            target.copy_(source[np.arange(SAMPLES) % len(source)])
        fixed = torch.cat(
            [layer.weight[..., i] for side in fresh.last_layer() for layer, i in side], -1
        )
    worst = float(split_gelman_rubin(fixed[None]).max())
    if worst > 1.1:
        warnings.warn(
            f"NUTS has not mixed: a fixed effect has split R-hat {worst:.2f}.", stacklevel=4
        )
