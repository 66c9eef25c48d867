"""The generative model, written once. Training and every answer run this program."""
# Pyro's annotations admit neither a plain tensor as a mask nor a key of one's own in ``infer``.
# mypy: disable-error-code="call-overload, arg-type"

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

import pyro
from pyro.distributions import Normal
from pyro.distributions.torch_distribution import TorchDistributionMixin
from pyro.poutine import block, mask
from torch import Tensor, nn

from cdvae_pyro.likelihoods import Likelihood
from cdvae_pyro.models.assignment import Assignment, Propensity, as_recorded
from cdvae_pyro.models.decoder import Decoded, Decoder, Outcome, Theta
from cdvae_pyro.models.lasting import Lasting, moved
from cdvae_pyro.models.latent import Latent
from cdvae_pyro.models.priors import Prior
from cdvae_pyro.models.transition import NextCovariates, Transition
from cdvae_pyro.models.treatment_law import TreatmentLaw
from cdvae_pyro.terms import Batch, Encoding


class Model(nn.Module):
    """Covariates, treatments and outcomes, given adjustment variables that nobody measured.

    For each member and unit, with the history h_t = (x_≤t, w_<t, y_<t)::

        u   ~ p(u)
        x_t ~ transition(h_t−1, w_t−1, y_t−1)
        w_t ~ assignment(h_t)
        y_t ~ likelihood(a(h_t, w_t) + b(h_t, w_t) · u)
        d_t ~ hazard(h_t, w_t, y_t, u)          the record ends, if an event can end it

    Under lasting confounding, a also holds what the treatments so far say of the unit's traits.
    The decoder gives a and b. In the CDVAE it is a network. In the mixed model it is linear, and
    its coefficients θ are sites too. Propensity weights and β belong to the loss.

    It is a plain ``nn.Module`` and leaves Pyro's parameter store alone; to train it with ``SVI``,
    register it with ``pyro.module``.
    """

    def joint(self, batch: Batch, assignment: Assignment | None = None) -> Tensor:
        """Whole records, observed in all periods at once. Returns y, ``(member, unit, time)``."""
        with plates(member=self.members):
            theta = {name: pyro.sample(name, p) for name, p in self.decoder.priors().items()}
            return self.units(batch, theta, assignment or self.propensity)

    def units(self, batch: Batch, theta: Theta, assignment: Assignment) -> Tensor:
        """Each unit's u, and its rows."""
        with plates(unit=batch.shape[0]):
            u = pyro.sample("u", self.latent.distribution(self.prior, batch.elapsed))
            with plates(time=batch.shape[1]):
                return self.row(batch, self.latent.by_row(u), theta, assignment).batch.outcome

    def row(
        self, now: Batch, u: Tensor, theta: Theta, assignment: Assignment, past: Row | None = None
    ) -> Row:
        """The sites of a row, or of all recorded rows at once. A simulated one has a ``past``."""
        transition = NextCovariates(self.transition, self.encoding, theta, now, past and past.batch)
        x = pyro.sample("x", transition.mask(False), obs=now.covariates)
        h = self.encoding.with_covariates(now, x)
        with mask(mask=h.assigned):
            w = pyro.sample("w", assignment(h), obs=h.treatment)
        if self.lasting is not None and w is not h.treatment and "traits" not in theta:
            # A treatment that is set tells nothing, and the unit is as its whole record shows it.
            theta = theta | {"traits": self.lasting.traits(self.propensity(h), h, "all").detach()}
        decoded = self.decode(h, theta, past and past.state)
        outcome = Outcome(self.likelihood, *decoded.predictor(w, u))  # a(h, w) + b(h, w) · u
        with mask(mask=h.observed):
            y = pyro.sample("y", outcome.distribution, obs=h.outcome, infer={"outcome": outcome})
        return Row(replace(h, treatment=w, outcome=y), outcome, decoded.state)

    def hazard(self, row: Row, theta: Theta) -> Tensor:
        """The chance that an event ends the record with a finished row."""
        if self.encoding.columns.event:
            return row.outcome.mean
        return self.transition.ending_odds(row.batch, self.encoding, theta).sigmoid()

    def forward(self, batch: Batch) -> Tensor:
        """:meth:`joint`, given covariates and treatments: ``w`` stays a site only for ``do``."""
        with block(hide=["x"]):
            return self.joint(batch, as_recorded)

    def __init__(
        self,
        encoding: Encoding,
        transition: Transition,
        decoder: Decoder,
        likelihood: Likelihood,
        prior: Prior,
        latent: Latent,
        propensity: Propensity,
        lasting: Lasting | None,
    ) -> None:
        super().__init__()
        self.lasting = lasting
        self.encoding, self.transition, self.propensity = encoding, transition, propensity
        self.decoder, self.likelihood, self.prior, self.latent = decoder, likelihood, prior, latent
        self.latent_dim = decoder.latent_dim
        self._shared: tuple[Batch, Decoded] | None = None

    @property
    def members(self) -> int:
        """The size of the member plate."""
        return len(self.propensity.staying)

    @property
    def doubts(self) -> int:
        """How many standard normal numbers a draw of the error in any lasting confounding takes."""
        return 0 if self.lasting is None else self.lasting.weights.shape[-1] - 1

    def decode(
        self,
        batch: Batch,
        theta: Theta | None = None,
        state: Tensor | None = None,
        law: TreatmentLaw | None = None,
    ) -> Decoded:
        """Run the decoder, at its estimates but for ``theta``, and from any recurrent ``state``.

        ``law`` is the propensity of these rows, if that is at hand.
        """
        if self._shared is not None and self._shared[0] is batch:
            return self._shared[1]
        theta = self.decoder.estimates() | (theta or {})
        mean, traits = None, theta.get("traits")
        if self.decoder.follows:
            mean = (law := law or self.propensity(batch)).basis_mean.detach()
        decoded = self.decoder(batch, theta, state, mean)
        decoded = decoded.given(self.encoding.outcome.given(batch.previous))
        if self.lasting is not None and traits is None:
            traits = self.lasting.traits(law or self.propensity(batch), batch, "now").detach()
        if traits is not None:
            decoded = moved(decoded, self.encoding.treatment, traits, theta.get("doubt"))
        # Where the data say little, the exponential of a normal posterior has an absurd mean.
        # A small hazard is such an exponential too.
        exponential = self.likelihood.link.exponential or self.encoding.columns.event
        return replace(decoded, reach=2.0) if exponential else decoded

    @contextmanager
    def sharing(self, batch: Batch, decoded: Decoded | None = None) -> Iterator[None]:
        """Within this block θ is fixed, and all calls share one run of the decoder on ``batch``."""
        self._shared = batch, decoded or self.decode(batch)
        try:
            yield
        finally:
            self._shared = None

    def parameter_priors(self, scale: float) -> dict[str, TorchDistributionMixin]:
        """By name, the prior of each parameter that is no site. A likelihood's own have this
        ``scale`` about their untrained values."""
        own = self.likelihood.named_parameters("likelihood")
        priors = {name: Normal(value.detach(), scale) for name, value in own}
        return priors | {f"decoder.{k}": p for k, p in self.decoder.weight_priors().items()}


class Row(NamedTuple):
    """A finished row: its values, the law of its outcome, and any recurrent state after it."""

    batch: Batch
    outcome: Outcome
    state: Tensor | None


@contextmanager
def plates(**sizes: int) -> Iterator[None]:
    """Enter some of the plates ``member`` or ``draw``, ``unit`` and ``time``, with these sizes."""
    dims = {"member": -3, "draw": -3, "unit": -2, "time": -1}
    with ExitStack() as stack:
        for name, size in sizes.items():
            stack.enter_context(pyro.plate(name, size, dim=dims[name]))
        yield
