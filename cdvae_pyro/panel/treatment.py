"""A treatment column, however it is labelled, as zeros and ones."""

import re
from dataclasses import dataclass

import numpy as np

from cdvae_pyro.errors import PanelError
from cdvae_pyro.panel.cells import BLANKS, FLAGS, NUMBER, Cells, spell
from cdvae_pyro.panel.columns import Label, listed, quoted

_BINARY = {"0", "1"}


@dataclass(frozen=True)
class Treatment:
    """Values (0, 1 or NaN), the label that means treated, and the (untreated, treated) names."""

    values: np.ndarray
    treated: Label
    arms: tuple[str, str]


def read_treatment(cells: Cells, treated: Label | None) -> Treatment:
    """Code a column with at most two labels. Only 0/1 and its spellings need no ``treated``."""
    codes, distinct = cells.distinct()
    spellings = [spell(value) for value in distinct.tolist()]
    meanings = [meaning(text) for text in spellings]
    labels = dict(sorted(zip(meanings, spellings, strict=True)))
    labels.pop("", None)
    if len(labels) > 2:
        raise _too_many_labels(cells, codes, meanings, labels)

    if treated is None:
        if not labels.keys() <= _BINARY:
            raise PanelError(
                f"Column {cells.name!r} holds {listed(list(labels.values()))}. Say which label "
                f"means treated, as in treated={quoted(list(labels.values())[-1])}."
            )
        treated = 1
    target = meaning(spell(treated))
    others = [key for key in labels if key != target]
    if not target or (target not in labels and not _could_be_the_other_arm(others, target)):
        raise PanelError(
            f"treated={treated!r} is not a label of column {cells.name!r}, which holds "
            f"{listed(list(labels.values())) or 'only blanks'}."
        )
    if {target, *labels} <= _BINARY:
        treated = int(target)
        labels = {"0": "0", "1": "1"} | labels
        others = [str(1 - treated)]

    # The last entry serves the code -1 of missing cells.
    coded = np.array([m == target if m else np.nan for m in [*meanings, ""]], dtype=np.float32)
    arms = labels[others[0]] if others else "untreated", labels.get(target, spell(treated))
    return Treatment(coded[codes], treated, arms)


def meaning(text: str) -> str:
    """Return one key for all the spellings of a label, which is empty for a blank."""
    text = text.casefold()
    if text in BLANKS:
        return ""
    if text in FLAGS:
        return str(FLAGS[text])
    return spell(float(text)) if re.fullmatch(NUMBER, text) else text


def _could_be_the_other_arm(others: list[str], target: str) -> bool:
    """Say whether a column without the treated label may be all untreated, not coded anew."""
    if len(others) != 1:
        return not others
    return bool(re.fullmatch(NUMBER, others[0])) == bool(re.fullmatch(NUMBER, target))


def _too_many_labels(
    cells: Cells, codes: np.ndarray, meanings: list[str], labels: dict[str, str]
) -> PanelError:
    counts = dict.fromkeys(meanings, 0)
    for meaning, count in zip(meanings, np.bincount(codes[codes >= 0]), strict=True):
        counts[meaning] += count
    rarest = min(labels, key=lambda meaning: (counts[meaning], meaning in _BINARY))
    return cells.error(
        int(np.argmax(codes == meanings.index(rarest))),
        f"A treatment takes two values, and this one takes {len(labels):,}: "
        f"{listed(list(labels.values()))}. Recode it as treated or not, or blank if unknown.",
    )
