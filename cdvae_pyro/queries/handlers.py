"""The Pyro handlers under which queries run the program, besides Pyro's own ``do``."""

from collections.abc import Callable
from typing import Any

import torch
from pyro.distributions import Bernoulli, MaskedDistribution
from pyro.poutine.do_messenger import DoMessenger
from pyro.poutine.messenger import Messenger
from torch import Tensor

from cdvae_pyro.seeding import seeded

#: From a site's message to a value for it.
Draw = Callable[[Any], Tensor]


class Redraw(Messenger):
    """Like ``poutine.uncondition``, but for the named sites only, each drawn in its own way."""

    def __init__(self, **sites: Draw) -> None:
        super().__init__()
        self.sites = sites

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] in self.sites:
            msg["value"] = self.sites[msg["name"]](msg)


class Policy(DoMessenger):
    """``do`` on a row's treatment, which ``choose`` decides once it has seen the covariates.

    ``known`` first replaces some columns of those, as pairs of their positions and their values.
    ``choose`` also says which treatments it has ``changed`` from their natural values.
    """

    def __init__(
        self, choose: Callable[[Tensor], tuple[Tensor, Tensor]], known: list[tuple[slice, Tensor]]
    ) -> None:
        super().__init__({})
        self.choose, self.known = choose, known

    def _pyro_post_sample(self, msg: Any) -> None:
        if msg["name"] == "x":
            for columns, values in self.known:
                msg["value"][..., columns] = values
            self.data["w"], self.changed = self.choose(msg["value"])


def afresh(site: Any) -> Tensor:
    """A plain draw."""
    return site["fn"].sample()


def where_blank(known: Tensor) -> Draw:
    """The recorded value where it is ``known``, and elsewhere a draw."""
    return lambda site: torch.where(known, site["value"], afresh(site))


def period_by_period(*key: int) -> Draw:
    """Outcomes from a stream for each period, as a sampler that rejects would otherwise let later
    rows disturb earlier ones."""

    def draw(site: Any) -> Tensor:
        outcomes = torch.empty_like(site["infer"]["outcome"].eta)
        for t in range(outcomes.shape[-1]):
            with seeded(*key, t):
                outcomes[..., t, None] = site["infer"]["outcome"].at(t).distribution.sample()
        return outcomes

    return draw


def by_quantile(*, mirrored: bool) -> Draw:
    """Draws from uniform numbers where the distribution can say, so that plans share their luck.

    If ``mirrored``, the second half of the units gets the opposite quantiles of the first.
    """

    def draw(site: Any) -> Tensor:
        law = site["fn"].base_dist if isinstance(site["fn"], MaskedDistribution) else site["fn"]
        draws, units, *rest = law.batch_shape + getattr(law, "noise_shape", ())
        uniform = torch.rand(draws, units // (1 + mirrored), *rest).clamp(1e-6, 1 - 1e-6)
        uniform = torch.cat([uniform, 1 - uniform], 1) if mirrored else uniform
        if isinstance(law, Bernoulli):
            return (uniform < law.probs).float()
        try:
            return law.icdf(uniform)
        except NotImplementedError:
            return law.sample()

    return draw
