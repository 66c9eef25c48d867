"""The one training loop, for every model and guide."""

import copy
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd
import torch
from pyro.poutine import block
from torch import Tensor, nn
from tqdm.auto import tqdm

from cdvae_pyro.errors import DivergenceError
from cdvae_pyro.inference.elbo import WeightedTraceELBO
from cdvae_pyro.inference.ensemble import Ensemble
from cdvae_pyro.inference.minibatches import Minibatches
from cdvae_pyro.inference.optimiser import Optimiser
from cdvae_pyro.inference.ranks import Ranks
from cdvae_pyro.inference.schedules import Schedule
from cdvae_pyro.inference.shrinkage import Relevance
from cdvae_pyro.inference.stopping import MOST_PHASES, Pace, Plateau
from cdvae_pyro.inference.weights import Weighting
from cdvae_pyro.models.assignment import Assignment
from cdvae_pyro.models.decoder import Decoded
from cdvae_pyro.models.treatment_law import TreatmentLaw
from cdvae_pyro.seeding import seeded
from cdvae_pyro.terms import CHUNK_ROWS, SAMPLE_ROWS, Batch, Records

Stop = Literal["converged", "step limit", "interrupted"]
HISTORY = ("loss", "reconstruction", "kl", "propensity_loss", "beta", "learning_rate", "held_out")
#: A step whose loss or gradient is not finite is skipped; this many in a row end the fit.
MOST_FAILURES = 5


@dataclass(frozen=True)
class Objective:
    """What is minimised, and how quickly."""

    weighting: Weighting
    schedule: Schedule
    pace: Pace


class Trainer(nn.Module):
    """Trains all members as one batch, and keeps the state that did best on held-out units.

    Each step's randomness follows from the seed and the step's number, so a run resumed from
    a checkpoint ends exactly where an unbroken one would.

    Attributes
    ----------
    ensemble, average, best
        The current iterate; the average of recent ones, which is free of most of the batches'
        noise; and the average that did best on held-out units.
    log
        For each step so far, its entries of the history.
    """

    def __init__(
        self,
        ensemble: Ensemble,
        records: Records,
        objective: Objective,
        *,
        seed: int,
        device: torch.device,
        ranks: Ranks,
    ) -> None:
        super().__init__()
        self.records, self.objective, self.seed = records, objective, seed
        self.device, self.ranks = device, ranks
        self.pace = objective.pace.scaled_to(len(records.panel))
        self.minibatches = Minibatches(records, self.pace.cells, ranks.size)
        self.ensemble = ensemble.to(device)
        # The twins share their layers' prior variances, which are buffers.
        twin = copy.deepcopy(ensemble, {id(buffer): buffer for buffer in ensemble.buffers()})
        self.average, self.best = twin.requires_grad_(False), copy.deepcopy(twin)
        self.optimiser = Optimiser(ensemble, self.average)
        self.relevance = Relevance(ensemble.model, self.minibatches.per_epoch)
        self.plateau = Plateau()
        self.log: list[list[float]] = []

        folds = ensemble.folds(records.panel)
        members = np.arange(ensemble.model.members)
        self.trains_on = torch.from_numpy(folds != members[:, None]).to(device)[..., None]
        sample = records.sample(max(2 * CHUNK_ROWS, min(len(records.panel) // 10, SAMPLE_ROWS)))
        views = self.average.views()
        for view in views:
            view.guide.training = True  # It is judged with the quick messages that it trains with.
        self.held_out = [
            (views[member], records.batch(units).to(device))
            for member, units in ensemble.unseen(records, sample)
        ]

    def run(self, progress: bool | None, after_check: Callable[[], None] | None) -> Stop:
        """Train until the held-out bound stalls. Ctrl-C keeps the best state so far."""
        annealing, failures = self.pace.annealing, 0
        hidden = True if self.ranks.rank else None if progress is None else not progress
        bar = tqdm(
            desc="Fitting", unit=" steps", initial=len(self.log), disable=hidden, leave=False
        )
        try:
            while not self.plateau.reached and len(self.log) < MOST_PHASES * annealing:
                failures = 0 if self._step(len(self.log)) else failures + 1
                if failures == MOST_FAILURES:
                    raise DivergenceError(_divergence(len(self.log)))
                if len(self.log) % self.pace.interval == 0:
                    self._check()
                    bar.set_postfix_str(f"held-out bound {self.plateau.best:.4f}", refresh=False)
                    if after_check:
                        after_check()
                bar.update()
        except KeyboardInterrupt:
            if self.plateau.best == -math.inf or self.ranks.size > 1:
                raise
            warnings.warn("Training was interrupted; the fit is the best so far.", stacklevel=4)
            return "interrupted"
        finally:
            bar.close()
        if self.plateau.best == -math.inf:
            raise DivergenceError(_divergence(len(self.log)))
        return "converged" if self.plateau.reached else "step limit"

    def follow(self, earlier: Trainer) -> None:
        """Number the steps on from an earlier training, whose result is the best so far."""
        self.log = earlier.log
        self._check()

    def history(self) -> pd.DataFrame:
        """One row per step. Losses are per training row, the KL is per unit."""
        return pd.DataFrame(self.log, columns=list(HISTORY)).rename_axis("step")

    def _step(self, step: int) -> bool:
        """Take one step, and say whether its loss and gradient were finite."""
        units, batch, share = self.minibatches.draw(self.seed, step, self.ranks)
        batch, counted = batch.to(self.device), self.trains_on[:, units]
        beta = float(self.objective.schedule(step / self.pace.annealing))
        beta = beta if step < self.pace.annealing else 1.0
        with seeded(self.seed, step, self.ranks.rank, device=self.device):
            loss, sums = self._loss(batch, counted, share, beta)
        self.ranks.add(sums)
        total, reconstruction, kl, treatments, rows, count = sums.tolist()
        rate = self.pace.learning_rate * self.plateau.slowdown * min((step + 1) / 10, 1)
        if finite := self.optimiser.step(loss, rate, self.ranks):
            with torch.no_grad():
                self.relevance.step(self.optimiser, rate)
                self.optimiser.average()

        rows, count = max(rows, 1), max(count, 1)
        terms = [total / rows, reconstruction / rows, kl / count, treatments / rows]
        self.log.append([*terms, beta, rate, math.nan])
        return finite

    def _loss(
        self, batch: Batch, counted: Tensor, share: float, beta: float
    ) -> tuple[Tensor, Tensor]:
        """An estimate of the whole panel's loss, and the sums that the step reports."""
        model, shares, rows = self.ensemble.model, share * counted, counted & batch.observed
        propensity = model.propensity(batch)
        with torch.no_grad():
            law = TreatmentLaw(propensity.kind, propensity.predictor.detach())
            chances = law.chances(batch.treatment)
        weights = self.objective.weighting(*chances, rows, units=self.records.panel.n_units)
        decoded = replace(model.decode(batch, law=law), weights=weights)
        elbo = WeightedTraceELBO(weights, beta, latents=("u",), weighted=("y",), share=shares)
        # Below β = 1 the loss has no floor: u memorises a few rows and their noise goes to zero.
        decoded = decoded.with_fixed_noise() if beta < 1 else decoded
        loss, (y, u, w) = _evaluate(elbo, self.ensemble, batch, decoded, lambda _: propensity)
        terms = [(term * shares).sum().item() for term in (y, -u, -w)]
        sums = [loss.item(), *terms, share * rows.sum().item(), shares.sum().item()]
        loss = loss + (self.ensemble.guide.side_loss(batch) * shares).sum()
        return loss, torch.tensor(sums, dtype=torch.float64, device=self.device)

    @torch.no_grad()
    def _check(self) -> None:
        """Score each member on its own fold, unweighted and at β = 1."""
        totals = torch.zeros(4, dtype=torch.float64, device=self.device)
        for index, (view, batch) in self.ranks.share(list(enumerate(self.held_out))):
            elbo = WeightedTraceELBO(latents=("u",))
            with seeded(self.seed, index, device=self.device):
                _, (y, u, w) = _evaluate(elbo, view, batch, view.model.decode(batch), None)
            totals[0] += (y + u).sum()
            totals[1] += w.sum()
            totals[2] += batch.observed.sum()
            totals[3] += batch.assigned.sum()
        self.ranks.add(totals)
        bound, treatments = (totals[:2] / totals[2:].clamp(min=1)).tolist()
        self.log[-1][-1] = bound
        if self.plateau.record(bound, annealing=len(self.log) <= self.pace.annealing):
            self.best.take(self.average, propensity=False)
        if treatments > self.plateau.best_propensity:
            self.plateau.best_propensity = treatments
            self.best.take(self.average, propensity=True)


def _evaluate(
    elbo: WeightedTraceELBO,
    ensemble: Ensemble,
    batch: Batch,
    decoded: Decoded,
    assignment: Assignment | None,
) -> tuple[Tensor, list[Tensor]]:
    """The loss, and each unit's unweighted terms for y, u and w, ``(member, unit, 1)``.

    All are quietly NaN where the parameters have left the family's domain.
    """
    program = block(partial(ensemble.model.joint, assignment=assignment), hide=["x"])
    with ensemble.model.sharing(batch, decoded), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Encountered (NaN|.inf)")
        try:
            loss = elbo.differentiable_loss(program, ensemble.guide, batch)
        except ValueError as error:
            # A user's distribution validates its arguments, and has no error class of its own.
            if "to satisfy the constraint" not in str(error):
                raise
            loss = decoded.parts[0].sum() * math.nan
            return loss, [loss.detach()] * 3
    return loss, [elbo.log_ratios[site].sum(-1, keepdim=True) for site in ("y", "u", "w")]


def _divergence(step: int) -> str:
    return (
        f"Training diverged at step {step}: the loss or its gradient is no longer finite. Look for "
        "extreme outcomes or covariates, try a likelihood with heavier tails, and check that any "
        "likelihood of your own has a finite log-density for every η."
    )
