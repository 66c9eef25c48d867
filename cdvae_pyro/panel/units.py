"""Unit ids: their canonical order and their stable hashes."""

import hashlib
import re

import numpy as np
import pandas as pd
from pandas.api import types

from cdvae_pyro.panel.cells import Cells, spell
from cdvae_pyro.panel.columns import quoted

#: An integer that loses nothing when it is stored as an int64 and printed again.
PLAIN_INTEGER = r"0|-?[1-9][0-9]{0,17}"


def read_units(cells: Cells, role: str = "unit") -> tuple[np.ndarray, pd.Index]:
    """Return each row's position among the sorted ids, and those ids."""
    mend = f"Every row needs a {role} id: fill it in, or remove the row if it is a total or a note."
    codes, ids = cells.distinct()
    cells.refuse(codes < 0, mend)
    if types.is_any_real_numeric_dtype(ids) and ids.dtype.kind != "O":
        infinite = np.isinf(ids.to_numpy(float))
        if infinite.any():
            cells.refuse(infinite[codes], "An id must be finite.")
        first = ids.argsort()
        ranks = first.argsort()
    else:
        # Going by the text makes one unit of 13 and "13", or of "A" and "A ".
        texts = [spell(value) for value in ids.tolist()]
        rank_of = {text: rank for rank, text in enumerate(sorted(set(texts), key=_sort_key))}
        ranks = np.array([rank_of[text] for text in texts])
        if "" in rank_of:
            cells.refuse(ranks[codes] == rank_of[""], mend)
        first = np.unique(ranks, return_index=True)[1]
    return ranks[codes], ids.take(first).set_names([cells.name] + [None] * (ids.nlevels - 1))


def read_clusters(cells: Cells, order: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the hash of each unit's cluster, given how rows sort into units."""
    codes, ids = read_units(cells, "cluster")
    first = np.repeat(order[starts[:-1]], np.diff(starts))
    if len(moved := np.flatnonzero(codes[order] != codes[first])):
        before = int(first[moved[0]])
        raise cells.error(
            int(order[moved[0]]),
            f"Yet that unit is in {quoted(spell(ids[codes[before]]))} in {cells.locate(before)}, "
            "and a unit has one cluster. Give it the one in which its treatment was assigned, "
            "usually its first.",
        )
    return hash_ids(ids)[codes[order[starts[:-1]]]]


def hash_ids(ids: pd.Index) -> np.ndarray:
    """Return a 64-bit BLAKE2b hash of each id's text."""
    digests = b"".join(
        hashlib.blake2b(spell(value).encode(errors="surrogatepass"), digest_size=8).digest()
        for value in ids.tolist()
    )
    return np.frombuffer(digests, dtype="<u8").astype(np.uint64)


def _sort_key(text: str) -> tuple[int, int, str]:
    """Order integers by value, so that ids sort alike as numbers and as text."""
    return (0, int(text), "") if re.fullmatch(PLAIN_INTEGER, text) else (1, 0, text)
