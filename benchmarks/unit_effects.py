"""Random effects of new units, from a peer's fitted fixed part and variance components.

Neither statsmodels nor GPBoost conditions a new unit on its own earlier rows, so this does it for
them: the best linear unbiased predictor for a normal outcome, and its Laplace analogue otherwise.
"""

from dataclasses import dataclass

import numpy as np

from benchmarks.task import Answers, Task, summarise
from cdvae_pyro.simulate.families import Bernoulli, Family, Normal

DRAWS = 400


@dataclass(frozen=True)
class MixedPredictor:
    """η under arm w is ``fixed[w] + design[w] · b``, with b ~ N(0, `covariance`) per unit.

    `fixed` is ``[arm, row]`` and `design` is ``[arm, row, effect]``, over the scored units.
    """

    fixed: np.ndarray
    design: np.ndarray
    covariance: np.ndarray
    family: Family

    def answer(self, task: Task) -> Answers:
        frame, rng = task.test.frame, np.random.default_rng(task.seed)
        lengths = frame.groupby("unit").size().to_numpy()
        present = np.arange(lengths.max()) < lengths[:, None]

        def by_unit(values: np.ndarray) -> np.ndarray:
            """``[arm, row, ...]`` as ``[arm, unit, position, ...]``. A design of 0 says nothing."""
            padded = np.zeros((len(values), *present.shape, *values.shape[2:]))
            padded[:, present] = values
            return padded

        y, w = by_unit(frame[["outcome", "treatment"]].to_numpy().T)
        # In whitened effects the prior is standard normal, even if the covariance is singular.
        variances, axes = np.linalg.eigh(self.covariance)
        design = by_unit(self.design @ (axes * np.sqrt(variances.clip(0))))
        fixed = by_unit(self.fixed)
        factual = np.where(w, fixed[1], fixed[0]), np.where(w[..., None], design[1], design[0]), y

        def potential_outcomes(seen: int, periods: slice) -> np.ndarray:
            """``[arm, unit, period, draw]`` given each unit's first `seen` rows."""
            effects = self._draw(*(values[:, :seen] for values in factual), rng=rng)
            return self.family.mean(fixed[:, :, periods, None] + design[:, :, periods] @ effects)

        steps = [potential_outcomes(now, slice(now, now + 1)) for now in range(y.shape[1])]
        given = {"all": potential_outcomes(len(steps), slice(None)), "past": np.concat(steps, 2)}
        effects = {name: summarise((arms[1] - arms[0])[present]) for name, arms in given.items()}
        untreated, treated = given["past"].mean(-1)
        return Answers(effects, np.where(w, treated, untreated)[present])

    def _draw(
        self, fixed: np.ndarray, design: np.ndarray, y: np.ndarray, *, rng: np.random.Generator
    ) -> np.ndarray:
        """``[unit, effect, draw]`` from the normal approximation at the posterior mode."""
        units, _, size = design.shape
        mode = np.zeros((units, size, 1))
        for _ in range(100):
            mean = self.family.mean(fixed + (design @ mode)[..., 0])
            if isinstance(self.family, Normal):
                curvature = np.full_like(mean, self.family.sd**-2)
                score = (y - mean) * curvature
            else:
                curvature = mean * (1 - mean) if isinstance(self.family, Bernoulli) else mean
                score = y - mean
            precision = np.eye(size) + design.mT @ (curvature[..., None] * design)
            step = np.linalg.solve(precision, design.mT @ score[..., None] - mode)
            mode += step / np.maximum(1, np.linalg.norm(step, axis=1, keepdims=True))
            if abs(step).max() < 1e-6:
                break
        # Antithetic draws add no Monte Carlo error to a mean that is linear in the effects.
        noise = rng.standard_normal((units, size, DRAWS // 2))
        return mode + np.linalg.cholesky(np.linalg.inv(precision)) @ np.concat([noise, -noise], -1)
