"""A simulated panel together with the truth about it."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from cdvae_pyro.errors import SettingError
from cdvae_pyro.panel.panel import Panel
from cdvae_pyro.simulate import bayes
from cdvae_pyro.simulate.linear import Drifting
from cdvae_pyro.simulate.plan_pairs import paired_plans
from cdvae_pyro.simulate.world import MEMORY, Past, Step, World

#: How many covariate values one period of a roll-out holds at once.
ROLLOUT_CELLS = 200_000


def _rows(by_period: ArrayLike) -> np.ndarray:
    """``[period, unit]`` in the frame's order: by unit, then by period."""
    return np.transpose(by_period).ravel()


class Simulation:
    """One draw of units from a scenario.

    Attributes
    ----------
    frame : pandas.DataFrame
        Columns ``unit, time, treatment, outcome, x1, ...``, sorted by unit and then by time.
        It holds nothing that an analyst could not observe.
    effect : numpy.ndarray
        The true τ of each row of `frame`, on the response scale.
    expected_effect : numpy.ndarray
        τ without the noise that differs between the arms. Only ``autoregressive`` has any.
    scored : numpy.ndarray
        Whether a row should count in a score.
    latents : numpy.ndarray
        The true u as ``[unit, dim]``, or as ``[unit, period, dim]`` where it drifts.
    likelihood : str
        The name of the family that generated the outcome.
    """

    def __init__(
        self, world: World, units: int, periods: int, seed: int | list[int], first_id: int = 0
    ) -> None:
        if units < 1 or periods < 1:
            raise SettingError(f"units and periods must be at least 1, not {units} and {periods}.")
        if np.min(seed) < 0:
            raise SettingError("seed must not be negative.")
        self._world, self._ids, self._periods = world, first_id + np.arange(units), periods
        self._seed = np.ravel(seed).tolist()
        self.likelihood = world.family.name

        self.effect, self.expected_effect = np.empty((2, units * periods))
        latents = []
        for period, step in enumerate(self._run(keep_covariates=MEMORY)):
            if period == 0:
                x = np.empty((units * periods, step.past.x[-1].shape[-1]))
            x[period::periods] = step.past.x[-1]
            self.effect[period::periods] = step.effect
            self.expected_effect[period::periods] = step.expected_effect
            latents.append(step.latents)
        drifts = isinstance(world, Drifting)
        self.latents = np.stack(latents, axis=1) if drifts else latents[0]
        self.scored = np.tile(np.arange(periods) >= world.unscored_periods, units)

        w, y = step.past.w[-periods:], step.past.y[-periods:]
        self.covariates = [f"x{number + 1}" for number in range(x.shape[1])]
        self.frame = pd.DataFrame(x, columns=self.covariates, copy=False)
        self.frame.insert(0, "outcome", _rows(y))
        self.frame.insert(0, "treatment", _rows(w).astype(int))
        self.frame.insert(0, "time", np.tile(np.arange(periods), units))
        self.frame.insert(0, "unit", np.repeat(self._ids, periods))

    def __repr__(self) -> str:
        name = type(self._world).__name__
        return f"Simulation({name}, {len(self._ids):,} units × {self._periods} periods)"

    @cached_property
    def panel(self) -> Panel:
        """`frame` as a `Panel`, with every covariate named."""
        roles: dict[str, Any] = {role: role for role in ("unit", "time", "treatment", "outcome")}
        return Panel(self.frame, **roles, covariates=self.covariates)

    def new_units(self, n: int = 500, seed: int = 0) -> Simulation:
        """Draw `n` other units, with other ids, over the same periods of the same world."""
        first_id = int(self._ids[-1]) + 1
        return Simulation(self._world, n, self._periods, [*self._seed, first_id, seed], first_id)

    def plan_effect(self, plan: ArrayLike, versus: ArrayLike, draws: int = 2_000) -> np.ndarray:
        """E[Y(plan) − Y(versus) | history, u] for the periods after each unit's last row.

        Parameters
        ----------
        plan, versus : array_like
            Treatments, 0 or 1, as ``[step]`` or ``[unit, step]``.
        draws : int
            Futures to average over. Both plans meet the same futures.

        Returns
        -------
        numpy.ndarray
            ``[unit, step]``.
        """
        if draws < 1:
            raise SettingError(f"draws must be at least 1, not {draws}.")
        latents = np.broadcast_to(self._last.latents, (draws, *self._last.latents.shape))
        return self._contrast(plan, versus, latents, stream=1)

    @property
    def has_bayes_rule(self) -> bool:
        """Whether the ``bayes_`` methods apply. They need a panel that shows the whole past."""
        return not self._world.hidden_periods

    def bayes_effect(self, given: Literal["all", "past"] = "all") -> np.ndarray:
        """The posterior mean of each row's τ under the true generator, with u unknown."""
        if given not in ("all", "past"):
            raise SettingError(f"given must be 'all' or 'past', not {given!r}.")
        posterior = self._posterior
        return _rows(posterior.effect_given_all if given == "all" else posterior.effect_given_past)

    def bayes_outcome(self) -> np.ndarray:
        """The posterior mean of each row's outcome, given its past and its treatment."""
        return _rows(self._posterior.outcome_given_past)

    def bayes_plan_effect(self, plan: ArrayLike, versus: ArrayLike) -> np.ndarray:
        """The posterior mean of `plan_effect` under the true generator, ``[unit, step]``."""
        return self._contrast(plan, versus, self._posterior.last_latents, stream=2)

    def _run(self, keep_covariates: int) -> Iterator[Step]:
        """The periods that the panel shows. Every call gives the same ones.

        Covariates are most of the memory, so only so many periods of them are carried along.
        """
        rng = self._stream(0)
        past, u = Past(), self._world.latents(len(self._ids), rng)
        for period in range(-self._world.hidden_periods, self._periods):
            step = self._world.step(past, u, rng)
            past, u = replace(step.past, x=step.past.x[-keep_covariates:]), step.latents
            if period >= 0:
                yield step

    @cached_property
    def _last(self) -> Step:
        # Run again on demand: most simulations never need it, and it is as large as the frame.
        return deque(self._run(keep_covariates=max(self._periods, MEMORY)), maxlen=1).pop()

    @cached_property
    def _posterior(self) -> bayes.Posterior:
        return bayes.posterior(self._world, self._last.past, self._stream(3))

    def _stream(self, *key: int) -> np.random.Generator:
        # Two entries at least, which keeps these streams apart from the calendar's shocks.
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(0, *key)))

    def _contrast(
        self, plan: ArrayLike, versus: ArrayLike, latents: np.ndarray, stream: int
    ) -> np.ndarray:
        plan, versus = paired_plans(plan, versus, len(self._ids))
        size = max(1, ROLLOUT_CELLS // (len(latents) * len(self.covariates)))
        effect = np.zeros(plan.shape)
        for first in range(0, len(self._ids), size):
            units = slice(first, first + size)
            for sign, treatments in ((1, plan), (-1, versus)):
                past, u = self._last.past.of(units), latents[:, units]
                for ahead, treatment in enumerate(treatments[units].T):
                    # A fresh stream for each step keeps the plans on common random numbers,
                    # however many of them a count outcome consumes.
                    step = self._world.step(past, u, self._stream(stream, first, ahead), treatment)
                    past, u = step.past, step.latents
                    effect[units, ahead] += sign * step.expected_outcome.mean(0)
        return effect
