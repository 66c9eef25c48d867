"""Which terms a model has, and how their values become its standardised inputs."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cdvae_pyro.terms import skew
from cdvae_pyro.terms import terms as t
from cdvae_pyro.terms.covariates import SMALLEST_INDICATOR_SCALE, Covariate
from cdvae_pyro.terms.history import History, Memory

#: How many earlier rows a history holds.
MEMORY = 24
#: Beyond this many columns, none has a lag or a curve of its own.
MANY_COLUMNS = 40


def lag_basis(rows: int) -> Tensor:
    """Overlapping ``(row, mean)`` weights, fine when recent and coarse when old.

    They are linear splines with knots evenly spaced in the log of the lag, so together they can
    follow any smooth decay.
    """
    knots = np.unique(np.geomspace(1, MEMORY, 6).round())
    hats = np.array([np.interp(np.arange(rows) + 1, knots, one) for one in np.eye(len(knots))])
    return torch.tensor(hats[hats.any(1)].T / hats.sum(1)[hats.any(1)]).float()


@dataclass(frozen=True)
class Inputs:
    """The recipe that turns a :class:`History` into inputs. The first input is the constant 1."""

    memory: Memory
    #: The terms, :class:`Current` ones first, and how many candidates each gives.
    terms: tuple[t.AnyTerm, ...]
    sizes: tuple[int, ...]
    #: The candidates that varied in training, and ``input = (candidate - centre) / scale``.
    kept: Tensor  # (input,)
    centre: Tensor  # (input,)
    scale: Tensor  # (input,)
    #: The positions of the current inputs that take many values.
    continuous: tuple[int, ...]

    @classmethod
    def draft(
        cls,
        covariates: tuple[Covariate, ...],
        columns: Tensor,
        units: np.ndarray,
        longest: int,
        codes: int,
        lags: int,
        further: list[t.AnyTerm],
    ) -> Inputs:
        """Choose the terms from a sample of ``(row, column)`` covariates and their rows' units.

        Treatments with many ``codes`` are remembered for fewer rows.
        """
        flags = [c.varies and i < c.width for c in covariates for i in range(len(c.labels))]
        changing = [i for i, flag in enumerate(flags) if flag]
        projection = torch.eye(len(flags))[:, changing]
        terms: list[t.AnyTerm] = [t.Intercept(), t.Covariates()]
        if skewed := skew.skewed_columns(columns):
            scores = torch.linspace(-2.5, 2.5, 21)
            knots = torch.stack([skew.knots(columns[:, i], units, scores) for i in skewed])
            terms.append(t.NormalScores(skewed, knots, scores))
        if len(changing) > 2:  # The two leading components stand for them in the longer past.
            leading = torch.linalg.eigh(columns[:, changing].T.double().cov()).eigenvectors[:, -2:]
            # An eigenvector's sign is arbitrary, and would otherwise follow rounding errors.
            leading = leading * leading.gather(0, leading.abs().argmax(0, keepdim=True)).sign()
            projection = projection @ leading.flip(-1).float()
            terms.append(t.Components(projection))
            terms += [t.CovariateLags(tuple(changing))] * (len(changing) <= MANY_COLUMNS)
        memory, unset = (
            Memory(max(min(longest - 1, MEMORY, 2 * MEMORY // codes), 1), max(lags, 1), projection),
            torch.empty(0),
        )
        basis = lag_basis(memory.rows)
        terms += [t.ComponentLags(basis), t.TreatmentLags(), *[t.OutcomeLags()] * (lags > 0)]
        terms += [*further, t.Start(lags > 0), t.Timing(memory.rows), t.Trend(), t.RecordSoFar()]
        return cls(memory, tuple(terms), (), unset, unset, unset, ())

    def standardised_on(self, history: History) -> Inputs:
        """Complete a draft from the histories of a flat sample of rows."""
        blocks = [term(history) for term in self.terms]
        values = torch.cat(blocks, -1).double()
        sizes = tuple(block.shape[-1] for block in blocks)
        every = replace(self, sizes=sizes, kept=torch.arange(sum(sizes)))
        centre, scale = values.mean(0), values.std(0)
        plain, start = every.positions(t.Intercept, t.Covariates), every.positions(t.Start)
        centre[plain], scale[plain] = 0, 1
        indicators = every.positions(t.TreatmentLags, t.Zeros, t.Start, t.Timing)
        scale[indicators] = scale[indicators].clamp(min=SMALLEST_INDICATOR_SCALE)
        lag, lags = every.positions(t.OutcomeLags, column=0), every.positions(t.OutcomeLags)
        # Rows that lack a lag hold 0 in its place, which must not make the others look extreme.
        having = (history.seen[:, None] > torch.arange(len(lags))).double().mean(0)
        scale[lags] /= having.clamp(min=1e-9).sqrt()
        if lag:  # The only earlier outcome is nearly always 0, so its own spread would inflate it.
            scale[start[2]] = scale[lag[0]].clamp(min=1e-3)
        varies = values.amax(0) - values.amin(0) > 1e-6
        varies[0] = True
        if history.seen.max() < 2:  # second rows need no terms of their own if none come later
            varies[start[1:]] = False
        kept = varies.nonzero()[:, 0]
        # A skewed covariate's curve is in its normal score.
        skewed = [
            i for term in self.terms if isinstance(term, t.NormalScores) for i in term.columns
        ]
        curved = [at for i, at in enumerate(every.positions(t.Covariates)) if i not in skewed]
        curved += every.positions(t.NormalScores, t.Components) + lag
        curved += every.positions(t.TreatmentLags)[: history.treatments.shape[-2]]
        continuous = tuple(
            int(varies[:at].sum())
            for at in curved
            if varies[at] and skew.is_continuous(values[:, at])
        )
        centre, scale = centre[kept].float(), scale[kept].float()
        return Inputs(self.memory, self.terms, sizes, kept, centre, scale, continuous)

    def __call__(self, history: History) -> Tensor:
        """The inputs, ``(..., input)``."""
        return self._standardised([term(history) for term in self.terms], len(self))

    def with_covariates(self, inputs: Tensor, covariates: Tensor) -> Tensor:
        """The inputs of rows with the same past, but these ``(..., column)`` covariates."""
        blocks = [term.of(covariates) for term in self.terms if isinstance(term, t.Current)]
        current = self._standardised(blocks, len(self.positions(t.Current)))
        past = inputs[..., current.shape[-1] :]
        return torch.cat([current, past.expand(*current.shape[:-1], -1)], -1)

    def __len__(self) -> int:
        return len(self.kept)

    @cached_property
    def sources(self) -> list[tuple[t.Term, int]]:
        """Each input's term, and its column among that term's candidates."""
        pairs = zip(self.terms, self.sizes, strict=True)
        candidates = [(term, column) for term, size in pairs for column in range(size)]
        return [candidates[i] for i in self.kept.tolist()]

    def positions(self, *kinds: type[t.Term], column: int | None = None) -> list[int]:
        """Where the inputs of these terms stand, or only those from one column of each."""
        return [
            position
            for position, (term, place) in enumerate(self.sources)
            if isinstance(term, kinds) and column in (None, place)
        ]

    def other_than(self, *kinds: type[t.Term]) -> list[int]:
        """Where the inputs of all other terms stand."""
        return [i for i, (term, _) in enumerate(self.sources) if not isinstance(term, kinds)]

    def _standardised(self, blocks: list[Tensor], size: int) -> Tensor:
        values = torch.cat(blocks, -1)
        kept = values.flatten(0, -2).index_select(1, self.kept[:size])
        return kept.sub_(self.centre[:size]).div_(self.scale[:size]).unflatten(0, values.shape[:-1])
