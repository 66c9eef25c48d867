"""Random batches of units of similar length."""

import numpy as np
import torch

from cdvae_pyro.inference.ranks import Ranks
from cdvae_pyro.terms import Batch, Records

#: A panel's inputs are kept if they are at most this many numbers, or else built for each batch.
MOST_KEPT = 50_000_000


class Minibatches:
    """Draws units with replacement from one length bucket, so that no batch is mostly padding.

    A batch holds about ``cells`` padded cells, and at ``least`` that many units.
    """

    def __init__(self, records: Records, cells: int, least: int) -> None:
        self._records, lengths = records, records.panel.lengths
        self._buckets = records.buckets()
        work = np.array([len(bucket) * lengths[bucket].max() for bucket in self._buckets])
        self._chances = work / work.sum()
        self._sizes = [
            max(min(cells // int(lengths[bucket].max()), len(bucket)), least)
            for bucket in self._buckets
        ]
        small = work.sum() * len(records.encoding.inputs) <= MOST_KEPT
        self._kept = [records.batch(bucket) for bucket in self._buckets] if small else None
        #: How many batches hold as many units as the panel.
        self.per_epoch = float(
            sum(len(b) / s for b, s in zip(self._buckets, self._sizes, strict=True))
        )

    def draw(self, seed: int, step: int, ranks: Ranks) -> tuple[np.ndarray, Batch, float]:
        """This rank's units and batch for a step, and how many units each stands for."""
        generator = np.random.default_rng([seed, step])
        index = generator.choice(len(self._buckets), p=self._chances)
        bucket, size = self._buckets[index], self._sizes[index]
        chosen = ranks.share(generator.integers(len(bucket), size=size))
        if self._kept is None:
            batch = self._records.batch(bucket[chosen])
        else:
            batch = self._kept[index].take(torch.from_numpy(chosen.copy()))
        return bucket[chosen], batch, ranks.size * len(bucket) / (size * self._chances[index])
