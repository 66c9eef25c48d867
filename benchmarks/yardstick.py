"""The tumour benchmark's yardstick, built by someone who knows the equations.

It is a linear mixed model of V_t+1 / V_t on 1, log V_t, radiotherapy and eight days of
chemotherapy, with correlated random effects on the first three, fitted by EM.
"""

import numpy as np
import pandas as pd

from cdvae_pyro.simulate.tumour import LARGEST

DAYS, RANDOM = 8, 3


def _design(volume: np.ndarray, radio: np.ndarray, chemo: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(volume)), np.log(volume.clip(min=1e-30)), radio, chemo])


def _recent(frame: pd.DataFrame) -> np.ndarray:
    """Each row's chemotherapy and that of the days before, the latest first."""
    chemo = frame.chemo.groupby(frame.unit)
    return np.nan_to_num(np.column_stack([chemo.shift(lag) for lag in range(DAYS)]))


def _rows(frame: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """The design and the ratio, both 0 in a first row and where the volume was clipped."""
    before = frame.volume.groupby(frame.unit).shift().to_numpy()
    usable = (before > 0) & frame.volume.between(0, LARGEST, "neither").to_numpy()
    x = _design(before, frame.radio.to_numpy(), _recent(frame))
    return np.where(usable[:, None], x, 0), np.where(usable, frame.volume / before, 0)


class Yardstick:
    def __init__(self, frame: pd.DataFrame) -> None:
        x, y = _rows(frame)
        both, starts = np.column_stack([x, y]), np.flatnonzero(frame.time == 0)
        by_unit = np.stack([np.add.reduceat(z[:, None] * both, starts) for z in x.T[:RANDOM]], 1)
        gram, self.noise, self.between = both.T @ both, 1e-3, 1e-2 * np.eye(RANDOM)
        for _ in range(100):
            inverse = np.linalg.inv(
                by_unit[..., :RANDOM] + self.noise * np.linalg.inv(self.between)
            )
            left = gram - np.einsum("uij,uik->jk", by_unit, inverse @ by_unit, optimize=True)
            self.fixed = np.linalg.solve(left[:-1, :-1], left[:-1, -1])
            residual = np.r_[-self.fixed, 1]
            own = np.vecdot(inverse, (by_unit @ residual)[:, None])
            self.between = own.T @ own / len(own) + self.noise * inverse.mean(0)
            self.noise = residual @ left @ residual / x[:, 0].sum()

    def volumes(
        self, frame: pd.DataFrame, rows: np.ndarray, chemo: np.ndarray, radio: np.ndarray
    ) -> np.ndarray:
        """The volumes after some rows under ``[row, step]`` plans, given the record so far."""
        x, y = _rows(frame)
        terms = x[:, :RANDOM, None] * np.column_stack([x[:, :RANDOM], y - x @ self.fixed])[:, None]
        sums = pd.DataFrame(terms.reshape(len(x), -1)).groupby(frame.unit.to_numpy()).cumsum()
        sums = sums.to_numpy().reshape(terms.shape)[rows]
        precision = sums[..., :RANDOM] + self.noise * np.linalg.inv(self.between)
        own = np.linalg.solve(precision, sums[..., RANDOM:])[..., 0]
        volume, recent, found = frame.volume.to_numpy()[rows], _recent(frame)[rows], []
        for c, r in zip(chemo.T, radio.T, strict=True):
            recent = np.column_stack([c, recent[:, :-1]])
            x = _design(volume, r, recent)
            volume = volume * (x @ self.fixed + np.vecdot(x[:, :RANDOM], own))
            found.append(volume)
        return np.column_stack(found)
