"""RMSM and CRN: an encoder for this period's outcome, and a decoder for later ones."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar

import pandas as pd
import torch
from torch import Tensor

from cdvae_pyro.baselines.inputs import Inputs, lagged
from cdvae_pyro.baselines.recurrent_fit import RecurrentFit
from cdvae_pyro.baselines.search import Problem, Search, Trial, choose
from cdvae_pyro.baselines.sequences import SequenceNetwork, Spans
from cdvae_pyro.errors import SettingError
from cdvae_pyro.panel.panel import Panel
from cdvae_pyro.precision import methods_in_float32

#: Searches for the network of the named stage.
Solver = Callable[[Problem, str], SequenceNetwork]


@methods_in_float32
@dataclass(frozen=True)
class _EncoderDecoder(ABC):
    horizon: int = 5
    search: Search = field(default_factory=Search, repr=False)

    #: Whether the decoder reads the previous step's outcome, besides its treatments.
    _feeds_back: ClassVar[bool]

    def __post_init__(self) -> None:
        if self.horizon < 0:
            raise SettingError(f"horizon must not be negative, but is {self.horizon}.")

    @abstractmethod
    def _adjust(
        self, encoding: Problem, decoding: Problem, solve: Solver
    ) -> tuple[Problem, Problem]:
        """Turn two plain regressions into ones that allow for how treatments were chosen."""

    def fit(self, panel: Panel, seed: int = 0) -> RecurrentFit:
        """Fit on four fifths of the units; the rest stop training and choose the settings."""
        inputs, records = Inputs.learn(panel), Spans.records(panel)
        if inputs.treatment.doses:
            raise SettingError(f"{type(self).__name__} takes arms, and no Dose. CausalForest does.")
        after = inputs.known_after(panel)
        encoding = Problem(
            "outcome",
            records,
            torch.tensor(inputs.history(panel, lags=1)),
            inputs.cells(inputs.treatment.values(panel)),
            len(inputs.treatment.cells),
            torch.tensor(inputs.outcome(panel)),
        )
        decoding = replace(
            encoding,
            spans=records.windows(self.horizon),
            inputs=torch.tensor(lagged(after, panel)[:, : None if self._feeds_back else -2]),
        )
        trials: list[Trial] = []

        def solve(problem: Problem, stage: str) -> SequenceNetwork:
            network, tried = choose(problem, self.search, stage)
            trials.extend(tried)
            return network

        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            encoding, decoding = self._adjust(encoding, decoding, solve)
            encoder, decoder = solve(encoding, "encoder"), None
            if self.horizon:
                context = torch.hstack(
                    [encoder.read(encoding.inputs, records), torch.tensor(after)]
                )
                decoder = solve(replace(decoding, context=context), "decoder")
        return RecurrentFit(inputs, encoder, decoder, self.horizon, pd.DataFrame(trials))


class RMSM(_EncoderDecoder):
    """The recurrent marginal structural model of Lim, Alaa and van der Schaar (2018).

    Two recurrent propensity networks give stabilised weights
    ``Π_t P(w_t | w_<t) / P(w_t | h_t)``, the product running over the periods predicted so far.
    The encoder and the decoder minimise weighted squared errors. The decoder reads treatments only.

    Parameters
    ----------
    horizon : int
        The longest plan that the decoder learns; 0 fits no decoder.
    search : Search
        The candidate settings of each network.
    """

    _feeds_back = False

    def _adjust(
        self, encoding: Problem, decoding: Problem, solve: Solver
    ) -> tuple[Problem, Problem]:
        def surprise(inputs: Tensor, stage: str) -> Tensor:
            """−log P(w_t | inputs so far), or 0 where the treatment is blank."""
            network = solve(replace(encoding, target="treatment", inputs=inputs), stage)
            return network.surprise(network.read(inputs, encoding.spans), encoding.treatment)

        log_ratio = -surprise(decoding.inputs, "numerator")
        log_ratio += surprise(encoding.inputs, "denominator")
        each_row = torch.arange(len(log_ratio))[:, None]
        one_step = stabilised_weights(log_ratio, each_row, ~encoding.treatment[each_row].isnan())
        encoding = replace(encoding, weigh=lambda rows: one_step[rows, 0])
        if self.horizon and len(decoding.spans):
            rows, present = next(decoding.spans.batches(len(decoding.spans)))
            # A window is known by its first row.
            by_window = torch.zeros(len(log_ratio), rows.shape[1])
            by_window[rows[:, 0]] = stabilised_weights(log_ratio, rows, present)
            decoding = replace(decoding, weigh=lambda rows: by_window[rows[:, 0], : rows.shape[1]])
        return encoding, decoding


def stabilised_weights(log_ratio: Tensor, rows: Tensor, present: Tensor) -> Tensor:
    """Running products along ``(span, step)`` rows, cut at the outer percentiles, of mean 1."""
    weights = log_ratio[rows].cumsum(-1).exp().masked_fill(~present, torch.nan)
    weights = weights.clamp(*weights.nanquantile(torch.tensor([0.01, 0.99]), dim=0))
    return (weights / weights.nanmean(0)).nan_to_num()


class CRN(_EncoderDecoder):
    """The counterfactual recurrent network of Bica, Alaa, Jordon and van der Schaar (2020).

    In the encoder and in the decoder, a classifier predicts the treatment from the representation
    and its gradient is reversed, so that the representation predicts the outcome but not the
    treatment. The decoder trains on observed outcomes and forecasts on its own predictions.

    Parameters
    ----------
    horizon : int
        The longest plan that the decoder learns; 0 fits no decoder.
    search : Search
        The candidate settings of each network.
    """

    _feeds_back = True

    def _adjust(
        self, encoding: Problem, decoding: Problem, solve: Solver
    ) -> tuple[Problem, Problem]:
        return replace(encoding, target="balanced"), replace(decoding, target="balanced")
