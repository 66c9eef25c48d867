"""What follows a row, which a plan needs: the next covariates, and perhaps the record's end."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, Self

import pyro
import torch
from pyro.distributions import Normal, TorchDistribution, constraints
from torch import Tensor

from cdvae_pyro.models.decoder import Theta
from cdvae_pyro.models.motion import Motion
from cdvae_pyro.terms import Batch, Encoding
from cdvae_pyro.terms.covariates import Covariate


class Atom(NamedTuple):
    """One of the :func:`sources`, held between two bounds, less a ``zero``: a line or a hinge."""

    source: int
    low: float = -torch.inf
    high: float = torch.inf
    zero: float = 0.0


#: A product of atoms.
Product = tuple[Atom, ...]


def design(terms: tuple[Product, ...], values: list[Tensor]) -> Tensor:
    """Some terms along a new first dimension, from the :func:`sources`."""

    def atom(source: int, low: float, high: float, zero: float) -> Tensor:
        return values[source] if high == torch.inf else values[source].clamp(low, high).sub_(zero)

    products = (reduce(torch.mul, (atom(*each) for each in term)) for term in terms)
    return torch.stack(torch.broadcast_tensors(*products))


def sources(
    row: Batch, encoding: Encoding, motions: tuple[Motion | None, ...], traits: Tensor | None
) -> list[Tensor]:
    """What the next covariates may follow from.

    These are a row's inputs, its centred treatment's basis, its unit's ``(..., trait)`` traits,
    its outcome's surprise, whether that outcome was a hurdle's zero, the outcome itself, and the
    signal of each covariate that moves. A design's columns also follow the next row's other
    covariates, whose signals then come last.
    """
    kind, outcome = encoding.treatment, encoding.outcome
    contrast = (kind.basis(row.treatment) - torch.tensor(kind.centre)) * row.assigned[..., None]
    signal = outcome.signal(row.outcome, row.extra) + outcome.link.offset(row.extra)
    signal = (row.outcome / row.previous).clamp(max=1e3) if outcome.link.relative else signal
    error = ((signal - row.anchor) / outcome.spread).where(row.observed, 0)
    zero, surprise = error.isneginf().float(), error.nan_to_num(neginf=0)
    level = (row.anchor + outcome.spread * surprise) / outcome.first_spread
    traits = level.new_zeros(1 + len(kind.groups)) if traits is None else traits
    lasting = traits.expand(*level.shape, -1).unbind(-1)
    found = [*row.inputs.unbind(-1), *contrast.unbind(-1), *lasting, surprise, zero, level]
    for (covariate, span), motion in zip(encoding.spans(), motions, strict=False):
        if motion is not None:
            found += motion.signal(covariate, row.covariates[..., span]).unbind(-1)
    return found


@dataclass(frozen=True)
class Regression:
    """Neighbouring outputs: some terms, plus each covariate's signal if they are ``anchored``."""

    #: The place of each output's signal among the sources.
    signals: tuple[int, ...]
    anchored: bool
    terms: tuple[Product, ...]
    weights: Tensor  # (term, output)
    #: A root of the weights' covariance, in units of their output's noise.
    root: Tensor  # (term, term)
    #: The weights of what multiplies that noise. Without any it is the same in every row.
    spread: Tensor  # (term, 1 or 0)


@dataclass(frozen=True)
class Transition:
    """A few terms for each covariate that changes, so its cost is linear in their number.

    Each column of such a covariate is one *output*, and a hurdle's log odds are one more.
    """

    #: One for each covariate, and None for one that stays as it is.
    motions: tuple[Motion | None, ...]
    regressions: tuple[Regression, ...]
    #: The outputs' noise: some common ``factors``, plus each one's ``own`` if that is not empty.
    factors: Tensor  # (factor, output)
    own: Tensor  # (output or 0,)
    #: The log odds that an event beside the outcome ends the record.
    ending: Regression | None

    @classmethod
    def still(cls, encoding: Encoding) -> Self:
        """The transition under which every covariate stays as it is."""
        return cls((None,) * len(encoding.covariates), (), torch.zeros(0, 0), torch.zeros(0), None)

    @property
    def normals(self) -> int:
        """How many standard normal numbers :meth:`noise` takes."""
        return len(self.factors) + len(self.own)

    def noise(self, normal: Tensor) -> Tensor:
        """The outputs' noise, from ``(..., normals)``."""
        shared = normal[..., : len(self.factors)] @ self.factors
        return (
            shared.addcmul_(normal[..., len(self.factors) :], self.own) if len(self.own) else shared
        )

    def moving(self, encoding: Encoding) -> Iterator[tuple[Covariate, slice, Motion]]:
        """Each covariate that moves, with its columns and its motion."""
        for (covariate, span), motion in zip(encoding.spans(), self.motions, strict=True):
            if motion is not None:
                yield covariate, span, motion

    def draw_weights(self, draws: int) -> Theta:
        """Draws of each regression's weights, from a site of standard noise."""
        most = max((len(each.terms) for each in self.regressions), default=0)
        normal = pyro.sample("transition", Normal(torch.zeros(draws, most, self.normals), 1, False))
        noise = self.noise(normal).split([len(each.signals) for each in self.regressions], -1)
        found = {
            f"transition {k}": each.weights + each.root @ noise[k][:, : len(each.terms)]
            for k, each in enumerate(self.regressions)
        }
        if (each := self.ending) is not None:
            normal = pyro.sample("ending", Normal(torch.zeros(draws, len(each.terms), 1), 1, False))
            found["ending"] = each.weights + each.root @ normal
        return found

    def ending_odds(self, row: Batch, encoding: Encoding, theta: Theta) -> Tensor:
        """The log odds of :attr:`ending` after these rows, at the units' standing in ``theta``."""
        if self.ending is None:
            return torch.full_like(row.outcome, -torch.inf)
        terms = design(self.ending.terms, sources(row, encoding, (), theta.get("standing")))
        weights = theta.get("ending", self.ending.weights)
        return (terms.flatten(-2).movedim(0, -1) @ weights).view(terms.shape[1:])


class NextCovariates(TorchDistribution):
    """The covariates of some rows, given the rows before. Nothing is computed until it is sampled.

    It is fitted apart from the rest, so it has no density in the ELBO. With ``before`` None the
    rows are whole records, and each follows the one to its left. A record's first row then stays.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    support = constraints.real_vector

    def __init__(
        self, law: Transition, encoding: Encoding, theta: Theta, now: Batch, before: Batch | None
    ) -> None:
        self.law, self.encoding, self.theta, self.now, self.before = (
            law,
            encoding,
            theta,
            now,
            before,
        )
        super().__init__(now.present.shape, now.covariates.shape[-1:], validate_args=False)

    @property
    def noise_shape(self) -> tuple[int]:
        """How many uniform numbers :meth:`icdf` takes for a row."""
        return (self.law.normals + sum(m.chancy for m in self.law.motions if m is not None),)

    def expand(self, batch_shape: torch.Size, _instance: None = None) -> Self:  # type: ignore[override]
        expanded = copy.copy(self)
        expanded._batch_shape = torch.Size(batch_shape)
        return expanded

    def sample(self, sample_shape: torch.Size | tuple[int, ...] = ()) -> Tensor:  # type: ignore[override]
        uniform = torch.rand(*sample_shape, *self.batch_shape, *self.noise_shape)
        return self.icdf(uniform.clamp(min=1e-6))

    def icdf(self, uniform: Tensor) -> Tensor:
        """The covariates that these uniform numbers produce."""
        law, before = self.law, self.before or self.now.map(lambda field: field.roll(1, 1))
        columns = list(before.covariates.expand(*uniform.shape[:-1], -1).split(1, -1))
        if not law.regressions:
            return before.covariates.expand(*uniform.shape[:-1], -1).clone()
        noise = law.noise(torch.special.ndtri(uniform[..., : law.normals]))
        values = sources(before, self.encoding, law.motions, self.theta.get("standing"))
        outputs = self._outputs(values, noise)
        chances = iter(uniform[..., law.normals :].unbind(-1))
        for covariate, span, motion in law.moving(self.encoding):
            own = [next(outputs) for _ in range(covariate.width + (motion.link == "hurdle"))]
            eta, moved = (torch.cat(x, -1) for x in zip(*own, strict=True))
            chance = next(chances) if motion.chancy else None
            columns[span] = (drawn := motion.draw(covariate, eta, moved, chance)).split(1, -1)
            if self.encoding.columns.design:
                values += motion.signal(covariate, drawn).unbind(-1)
            if covariate.flagged:
                columns[span.stop] = 0 * columns[span.stop]
        result = torch.cat(columns, -1)
        if self.before is None:
            result[..., 0, :] = self.now.covariates[:, 0]
        return result

    def _outputs(self, values: list[Tensor], noise: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each output's predictor and noise, ``(..., 1)``, from the ``values`` by then at hand."""
        sizes = [len(each.signals) for each in self.law.regressions]
        for k, (each, own) in enumerate(
            zip(self.law.regressions, noise.split(sizes, -1), strict=True)
        ):
            terms = design(each.terms, values)
            shape, terms = terms.shape[1:], terms.flatten(-2).movedim(0, -1)
            eta = (terms @ self.theta.get(f"transition {k}", each.weights)).view(*shape, -1)
            if each.anchored:
                eta = eta + torch.stack([values[signal] for signal in each.signals], -1)
            if each.spread.numel():
                own = own * (terms @ each.spread).view(*shape, 1).clamp(0.1, 10)
            yield from zip(eta.expand_as(own).split(1, -1), own.split(1, -1), strict=True)
