"""A ``Trace_ELBO`` with weights on the likelihood and a scale on the KL term."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from pyro.distributions import Unit
from pyro.distributions.util import broadcast_shape
from pyro.infer import Trace_ELBO
from pyro.poutine.messenger import Messenger
from pyro.poutine.trace_struct import Trace
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from cdvae_pyro.errors import SettingError

Scale = Tensor | float
Sites = Collection[str] | None


class Terms(NamedTuple):
    """The two terms of the bound, without weights or β: ELBO = reconstruction − kl."""

    reconstruction: float
    kl: float


class WeightedTraceELBO(Trace_ELBO):
    """−Σ α E_q[log p(y | u)] + β KL(q ‖ p), for any Pyro model and guide.

    With α = β = 1 this is ``Trace_ELBO``. The attributes may be changed between steps, and may be
    0. See El Bouchattaoui et al. (2023) for the weights and Fu et al. (2019) for cycling β.

    Parameters
    ----------
    weights : Tensor, float or callable
        α, for each weighted site. It must broadcast to the site's batch shape, and no gradient
        flows into it. A callable receives the model's arguments.
    beta : float or callable
        β. A callable takes no argument and is asked once for each particle.
    latents : collection of str, optional
        The sites that β applies to. By default, every site that is not observed.
    weighted : collection of str, optional
        The observed sites that α applies to. By default, all of them.
    share : Tensor or float
        Multiplies both terms: how many units each one stands for, or 0 to hold it out.
    **options
        As for ``Trace_ELBO``.

    Attributes
    ----------
    terms : Terms
        The terms at the latest evaluation.
    log_ratios : dict of str to Tensor
        What they are sums of: each site's log p − log q, masked but not scaled.

    Examples
    --------
    >>> elbo = WeightedTraceELBO(weights=alpha)
    >>> svi = SVI(model, guide, Adam({"lr": 0.01}), elbo)
    >>> for step in range(1000):
    ...     elbo.beta = Cyclical()(step / 500)
    ...     svi.step(data)
    """

    def __init__(
        self,
        weights: Scale | Callable[..., Scale] = 1.0,
        beta: float | Callable[[], float] = 1.0,
        *,
        latents: Sites = None,
        weighted: Sites = None,
        share: Scale = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.weights, self.beta, self.latents, self.share = weights, beta, latents, share
        self.weighted = weighted
        self.terms = Terms(float("nan"), float("nan"))
        self.log_ratios: dict[str, Tensor] = {}

    def _get_trace(self, model: Any, guide: Any, args: Any, kwargs: Any) -> tuple[Trace, Trace]:
        weights = self.weights(*args, **kwargs) if callable(self.weights) else self.weights
        beta = self.beta() if callable(self.beta) else self.beta
        weights = weights.detach() if isinstance(weights, Tensor) else weights
        scaling = _Scaling(self, weights, beta)
        traces = super()._get_trace(scaling(model), scaling(guide), args, kwargs)
        self.log_ratios = scaling.log_ratios(*traces)
        self.terms = scaling.terms(traces[0], self.log_ratios)
        return traces


class _Scaling(Messenger):
    """Multiplies each site's scale. Unlike ``poutine.scale`` it accepts zeros."""

    def __init__(self, loss: WeightedTraceELBO, weights: Scale, beta: float) -> None:
        super().__init__()
        self.weights, self.beta, self.share = weights, beta, loss.share
        self.latents, self.weighted = loss.latents, loss.weighted
        self.plain_scales: dict[str, Scale] = {}

    def _pyro_sample(self, msg: Any) -> None:
        if site_is_subsample(msg) or isinstance(msg["fn"], Unit):
            return
        if msg["is_observed"]:
            if msg["infer"].get("_deterministic"):
                return
            factor = self.weights if self.weighted is None or msg["name"] in self.weighted else 1
            _check_shape(factor, msg)
        elif self.latents is None or msg["name"] in self.latents:
            factor = self.beta
        else:
            return
        plain = self.plain_scales[msg["name"]] = msg["scale"] * self.share
        msg["scale"] = plain * factor

    @torch.no_grad()
    def log_ratios(self, model: Trace, guide: Trace) -> dict[str, Tensor]:
        ratios = {}
        for name in self.plain_scales.keys() & model.nodes.keys():
            site = model.nodes[name]
            ratio = site["unscaled_log_prob"].detach()
            if name in guide.nodes:
                ratio = ratio - guide.nodes[name]["unscaled_log_prob"]
            mask = True if site["mask"] is None else site["mask"]
            ratios[name] = torch.where(torch.as_tensor(mask, device=ratio.device), ratio, 0)
        return ratios

    def terms(self, model: Trace, ratios: dict[str, Tensor]) -> Terms:
        totals = {True: 0.0, False: 0.0}
        for name, ratio in sorted(ratios.items()):
            totals[model.nodes[name]["is_observed"]] += float(
                (ratio * self.plain_scales[name]).sum()
            )
        return Terms(totals[True], -totals[False])


def _check_shape(weights: Scale, site: Any) -> None:
    """Pyro would broadcast a misshaped scale and silently count rows several times."""
    if not isinstance(weights, Tensor):
        return
    distribution, value = site["fn"], site["value"]
    observed = value.shape[: value.dim() - len(distribution.event_shape)]
    shape = broadcast_shape(distribution.batch_shape, observed)
    pairs = zip(reversed(weights.shape), reversed(shape), strict=False)
    if weights.dim() > len(shape) or any(given not in (1, size) for given, size in pairs):
        raise SettingError(
            f"Weights of shape {tuple(weights.shape)} do not fit the site {site['name']!r}, "
            f"whose batch shape is {tuple(shape)}."
        )
