"""A treatment column, however it is labelled, as the places of its arms or as doses."""

import math
import re
import unicodedata
from dataclasses import dataclass

import numpy as np
import pandas as pd

from cdvae_pyro.errors import PanelError
from cdvae_pyro.panel.cells import BLANKS, FLAGS, NUMBER, Cells, spell
from cdvae_pyro.panel.columns import Columns, listed, quoted
from cdvae_pyro.panel.kinds import Arms, Dose, Kind, Label
from cdvae_pyro.panel.limits import MAX_COMBINATIONS, MAX_DOSE

_BINARY = {"0", "1"}


@dataclass(frozen=True)
class Treatment:
    """Values with NaN for a blank, any label that means treated, and the arms, reference first."""

    values: np.ndarray
    treated: Label | None
    arms: tuple[str, ...]


def read_treatment(cells: Cells, kind: Kind, columns: Columns) -> Treatment:
    """Read a column as the kind of treatment that the user says it is."""
    if isinstance(kind, Dose):
        doses = cells.numbers(f" Write treatment=Arms({cells.name!r}) if it holds labels.")
        cells.refuse(abs(doses) > MAX_DOSE, "No dose is that large: correct it, or leave it blank.")
        known = doses[~np.isnan(doses)]
        if known.size and 0 < known.std() < 1e-4 * abs(known.mean()):
            raise PanelError(
                f"The doses in {cells.name!r} differ only from their fifth digit on, which is too "
                f"fine to keep. Subtract a constant from them, such as {known.min():.15g}."
            )
        return Treatment(doses.astype(np.float32), None, ())
    if isinstance(kind, Arms):
        return _read_arms(cells, kind.reference, implied=columns.available is not None)
    return _read_two(cells, columns.treated)


def check_combinations(labels: dict[str, tuple[str, ...]]) -> None:
    """Refuse treatments with more combinations than the limit."""
    sizes = {name: len(arms) or 3 for name, arms in labels.items()}
    if (count := math.prod(sizes.values())) > MAX_COMBINATIONS:
        each = " × ".join(f"{size:,} for {quoted(name)}" for name, size in sizes.items())
        each += "" if all(labels.values()) else ", where a dose counts as 3"
        raise PanelError(
            f"The treatments have too many combinations: {count:,} ({each}); the limit is "
            f"{MAX_COMBINATIONS}. Merge rare arms, write Dose(column) for an amount, or move the "
            "treatments that you will not ask about to covariates=."
        )


def _read_arms(cells: Cells, reference: Label | None, implied: bool) -> Treatment:
    """An ``implied`` reference is what unavailable rows get, and need not be written anywhere."""
    codes, distinct = cells.distinct()
    spellings = [spell(value) for value in distinct.tolist()]
    keys = [arm_key(text) for text in spellings]
    labels = dict(sorted(zip(keys, spellings, strict=True), reverse=True))
    labels.pop("", None)
    if isinstance(cells.values.dtype, pd.CategoricalDtype):
        order = list(dict.fromkeys(arm_key(spell(x)) for x in cells.values.cat.categories.tolist()))
    else:
        order = sorted(labels, key=lambda k: (float(k) if re.fullmatch(NUMBER, k) else math.inf, k))
    order = [key for key in order if key in labels]
    if reference is not None:
        if (first := arm_key(spell(reference))) not in labels and implied:
            labels[first], order = spell(reference), [first, *order]
        if first not in labels:
            raise PanelError(
                f"reference={reference!r} is not an arm of column {cells.name!r}, which holds "
                f"{listed([labels[key] for key in order], 12) or 'only blanks'}."
            )
        order.sort(key=lambda key: key != first)
    place = {key: arm for arm, key in enumerate(order)}
    # The last entry serves the code -1 of missing cells.
    coded = np.array([place.get(key, np.nan) for key in [*keys, ""]], dtype=np.float32)
    return Treatment(coded[codes], None, tuple(labels[key] for key in order) or ("",))


def _read_two(cells: Cells, treated: Label | None) -> Treatment:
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


def arm_key(text: str) -> str:
    """Return one key for all the spellings of a label, which is empty for a blank."""
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    if text in BLANKS:
        return ""
    return spell(float(text)) if re.fullmatch(NUMBER, text) else text.removesuffix(".")


def meaning(text: str) -> str:
    """Return the key of one of two labels, of which yes and true mean 1."""
    return str(FLAGS.get(key := arm_key(text), key))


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
        counts[meaning] += int(count)
    rarest = min(labels, key=lambda meaning: (counts[meaning], meaning in _BINARY))
    return cells.error(
        int(np.argmax(codes == meanings.index(rarest))),
        f"A treatment given by its name alone takes two values, and this one takes "
        f"{len(labels):,}: {listed(list(labels.values()))}. Write treatment=Arms({cells.name!r}) "
        f"if they are arms, or treatment=Dose({cells.name!r}) if they are amounts. Otherwise "
        "recode it as treated or not, or blank if unknown.",
    )
