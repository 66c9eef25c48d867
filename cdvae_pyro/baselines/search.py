"""Training a sequence network, and choosing its settings on held-out units."""

import copy
import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

from cdvae_pyro.baselines.sequences import SequenceNetwork, Spans, reverse_gradient
from cdvae_pyro.errors import DivergenceError, PanelError, SettingError

#: An epoch on a small panel passes over it again until it has made this many updates.
FEWEST_UPDATES = 25
#: Epochs without a better held-out loss before the learning rate halves, and before stopping.
SLOW_AFTER, STOP_AFTER = 3, 10


@dataclass(frozen=True)
class Setting:
    """One candidate for a network. `balance` is the final strength of CRN's gradient reversal."""

    hidden: int = 64
    learning_rate: float = 0.01
    dropout: float = 0.0
    balance: float = 1.0
    epochs: int = 100

    def __post_init__(self) -> None:
        positive = min(self.hidden, self.learning_rate, self.epochs) > 0
        if not (positive and 0 <= self.dropout < 1 and self.balance >= 0):
            raise SettingError(
                f"{self} needs a positive size, learning rate and number of epochs, "
                "a dropout from 0 to below 1, and a balance of at least 0."
            )


CANDIDATES = (
    Setting(hidden=24, learning_rate=0.01),
    Setting(hidden=24, learning_rate=0.003, balance=0.1),
    Setting(hidden=48, learning_rate=0.01, balance=0.1),
    Setting(hidden=48, learning_rate=0.003, dropout=0.1),
    Setting(hidden=96, learning_rate=0.01, dropout=0.1, balance=0.1),
    Setting(hidden=96, learning_rate=0.003),
)


@dataclass(frozen=True)
class Search:
    """The candidates for each network. Only RMSM has the first two, its propensity networks."""

    numerator: tuple[Setting, ...] = CANDIDATES[:2]
    denominator: tuple[Setting, ...] = CANDIDATES[:4]
    encoder: tuple[Setting, ...] = CANDIDATES
    decoder: tuple[Setting, ...] = CANDIDATES

    def __post_init__(self) -> None:
        if not all(vars(self).values()):
            raise SettingError("Every network of a Search needs at least one Setting.")

    @classmethod
    def only(cls, setting: Setting) -> Self:
        """No search: one setting for every network."""
        return cls(*[(setting,)] * 4)


class Trial(NamedTuple):
    """How one candidate did. `seconds` is CPU time."""

    stage: str
    setting: Setting
    loss: float
    epochs: int
    seconds: float
    chosen: bool = False


@dataclass(frozen=True)
class Problem:
    """What one network is to learn. Tensors have one entry per row, with NaN for a blank."""

    #: "treatment" for a propensity, "outcome" for a regression, and "balanced" for a regression
    #: whose representation is also trained to hide the treatment.
    target: Literal["treatment", "outcome", "balanced"]
    spans: Spans
    inputs: Tensor
    #: Each row's combination of arms, and how many of those there are.
    treatment: Tensor
    arms: int
    outcome: Tensor
    #: Maps a batch's ``(span, step)`` rows to the weights of their squared errors.
    weigh: Callable[[Tensor], Tensor] | None = None
    #: For a decoder, what is known at the end of each row.
    context: Tensor | None = None

    @property
    def batch_size(self) -> int:
        """Records are long and few; a decoder's windows are short and many."""
        return 64 if self.context is None else 512

    def network(self, setting: Setting) -> SequenceNetwork:
        """An untrained network of the right widths."""
        context = 0 if self.context is None else self.context.shape[1]
        return SequenceNetwork(
            self.inputs.shape[1], setting.hidden, self.arms, setting.dropout, context
        )

    def counted(self, rows: Tensor, present: Tensor) -> Tensor:
        """The cells with a target. A window ends at its first blank treatment."""
        known = present & ~self.treatment[rows].isnan()
        if self.context is not None:
            known = known.cummin(-1).values
        return known if self.target == "treatment" else known & ~self.outcome[rows].isnan()

    def losses(
        self, network: SequenceNetwork, rows: Tensor, present: Tensor, reversal: float | None = None
    ) -> Tensor:
        """The loss of each counted cell. The adversary's is added only if `reversal` is given."""
        state = None if self.context is None else network.start(self.context[rows[:, 0] - 1])
        counted = self.counted(rows, present)
        representation = network(self.inputs[rows], state)[0][counted]
        treatment, outcome = self.treatment[rows[counted]], self.outcome[rows[counted]]
        if self.target == "treatment":
            return network.surprise(representation, treatment)
        losses = (network.outcome(representation, treatment) - outcome) ** 2
        if self.weigh is not None:
            losses = losses * self.weigh(rows)[counted]
        if self.target == "balanced" and reversal is not None:
            losses = losses + network.surprise(
                reverse_gradient(representation, reversal), treatment
            )
        return losses


def choose(problem: Problem, search: Search, stage: str) -> tuple[SequenceNetwork, list[Trial]]:
    """Train each of a stage's candidates, and return the one with the lowest held-out loss."""
    training, held_out = (problem.spans[problem.spans.held_out == side] for side in (False, True))
    for spans in (training, held_out):
        if not len(spans) or not any(problem.counted(*b).any() for b in spans.batches(256)):
            raise PanelError(
                f"Too few units have usable rows to train the {stage} and hold a fifth out."
                + " Pass horizon=0 to fit without it." * (stage == "decoder")
            )
    networks, trials = [], []
    seed = int(torch.randint(2**31, ()))
    for setting in getattr(search, stage):
        # A candidate's result then does not depend on which others are tried.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            network, loss, epochs, seconds = _train(problem, setting, training, held_out)
        networks.append(network)
        trials.append(Trial(stage, setting, loss, epochs, seconds))
    best = min(range(len(trials)), key=lambda index: trials[index].loss)
    if math.isinf(trials[best].loss):
        raise DivergenceError(f"No {stage} reached a finite loss. Try a lower learning rate.")
    trials[best] = trials[best]._replace(chosen=True)
    return networks[best].eval().requires_grad_(False), trials


def _train(
    problem: Problem, setting: Setting, training: Spans, held_out: Spans
) -> tuple[SequenceNetwork, float, int, float]:
    """The best network met, its held-out loss, the epochs run and the CPU seconds taken."""
    network = problem.network(setting)
    optimiser = torch.optim.Adam(network.parameters(), setting.learning_rate, fused=True)
    slowing = torch.optim.lr_scheduler.ReduceLROnPlateau(optimiser, factor=0.5, patience=SLOW_AFTER)
    start, size = time.process_time(), problem.batch_size
    passes = math.ceil(FEWEST_UPDATES / math.ceil(len(training) / size))
    best, best_loss, best_epoch = network, math.inf, 0
    for epoch in range(1, setting.epochs + 1):
        # Ganin's ramp, 2 / (1 + exp(−10 p)) − 1, over the share p of training done.
        reversal = setting.balance * math.tanh(5 * epoch / setting.epochs)
        network.train()
        for batch in itertools.chain(*(training.batches(size, True) for _ in range(passes))):
            losses = problem.losses(network, *batch, reversal)
            optimiser.zero_grad()
            (losses.sum() / max(len(losses), 1)).backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimiser.step()
        network.eval()
        with torch.no_grad():
            parts = [problem.losses(network, *batch) for batch in held_out.batches(4 * size)]
        loss = float(torch.cat(parts).mean())
        slowing.step(loss)
        if loss < best_loss * (1 - 1e-4):
            best, best_loss, best_epoch = copy.deepcopy(network), loss, epoch
        elif epoch - best_epoch >= STOP_AFTER:
            break
    return best, best_loss, epoch, time.process_time() - start
