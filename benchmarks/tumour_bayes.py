"""The tumour benchmark's Bayes rule, the expected volume given a patient's record.

It knows the equations and the population, and has only a patient's α, β and ρ to infer. The ratio
of two volumes is linear in those, so a few sums give the likelihood of a large sample of patients.
"""

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from cdvae_pyro.simulate.tumour import CAPACITY, LARGEST, Tumour

PATIENTS, DRAWS = 150_000, 200


def _slopes(volume: np.ndarray, drug: np.ndarray, radio: np.ndarray) -> np.ndarray:
    """What α, β and ρ each add to the ratio."""
    return np.stack([-2.4 * radio, -drug, np.log(CAPACITY / volume.clip(min=1e-300))], -1)


class BayesRule:
    def __init__(self, seed: int) -> None:
        population = Tumour(PATIENTS, 1, [seed, 99])
        kind = population.frame.query("time == 0")["type"].to_numpy()
        self.patients = {each: population.latents[kind == each] for each in (1, 2, 3)}

    def volumes(
        self, frame: pd.DataFrame, rows: np.ndarray, chemo: np.ndarray, radio: np.ndarray
    ) -> np.ndarray:
        """The expected volumes after some rows under ``[row, step]`` plans, given the record."""
        unit, volume = frame.unit, frame.volume.to_numpy()
        drug = frame.chemo.fillna(0).groupby(unit).transform(lambda c: lfilter([5], [1, -0.5], c))
        before = frame.volume.groupby(unit).shift().to_numpy()
        usable = (before > 0) & (volume > 0) & (volume < LARGEST)
        x = _slopes(before, drug.to_numpy(), frame.radio.to_numpy())
        x = np.where(usable[:, None], np.column_stack([x, 1 - volume / before]), 0)
        products = pd.DataFrame((x[:, :, None] * x[:, None]).reshape(len(x), -1))
        sums, kinds = products.groupby(unit).cumsum().to_numpy(), frame["type"].to_numpy()
        traits = self._posterior(sums[rows], kinds[rows])

        now, left, found = np.tile(volume[rows], (DRAWS, 1)), drug.to_numpy()[rows], []
        for c, r in zip(chemo.T, radio.T, strict=True):
            left = left / 2 + 5 * c
            slopes = _slopes(*np.broadcast_arrays(now, left, r))
            now = (now * (1 + np.vecdot(slopes, traits))).clip(min=0)
            found.append(now.mean(0))
        return np.column_stack(found)

    def _posterior(self, sums: np.ndarray, kinds: np.ndarray) -> np.ndarray:
        """Systematic draws from the patients of each row's type, ``[draw, row, trait]``."""
        found, levels = np.empty((DRAWS, len(sums), 3)), (np.arange(DRAWS) + 0.5) / DRAWS
        for kind, patients in self.patients.items():
            patients = patients[patients[:, 0].argsort()]
            terms = np.column_stack([patients, np.ones(len(patients))])
            terms = (terms[:, :, None] * terms[:, None]).reshape(len(terms), -1) / (2 * 0.01**2)
            distinct, which = np.unique(sums[kinds == kind], axis=0, return_inverse=True)
            chosen = []
            for own in distinct:
                misfit = terms @ own
                mass = np.exp(np.maximum(misfit.min() - misfit, -50)).cumsum()
                chosen.append(mass.searchsorted(levels * mass[-1]))
            found[:, kinds == kind] = patients[np.array(chosen)[which].T]
        return found
