"""Finding a file's header: it is the row that holds the names the user asked for."""

from collections.abc import Iterable, Sequence

from cdvae_pyro.errors import PanelError
from cdvae_pyro.panel.columns import loose, unknown_column

#: The header is looked for in this many rows from the top.
HEADER_ROWS = 200


def holds(row: Sequence[str], names: Sequence[str]) -> int:
    """Count the names that a row holds, ignoring spaces and letter case."""
    cells = {loose(cell) for cell in row}
    return sum(loose(name) in cells for name in names)


def find_header[Place](
    candidates: Iterable[tuple[Place, Sequence[str]]], names: Sequence[str]
) -> tuple[Place, Sequence[str]]:
    """Return the first row that holds every name, or else the likeliest header."""
    best, best_score = None, (0, 0)
    for place, row in candidates:
        found = holds(row, names)
        if found == len(names):
            return place, row
        score = (found, sum(cell.strip()[:1].isalpha() for cell in row))
        if any(row) and (best is None or score > best_score):
            best, best_score = (place, row), score
    if best is None:
        raise PanelError("The file is empty.")
    return best


def name_columns(header: Sequence[str], names: Sequence[str], notes: list[str]) -> list[str]:
    """Return distinct names for a header's cells, with the user's spelling for theirs."""
    header = [cell.strip() for cell in header]
    positions: dict[str, list[int]] = {}
    for index, cell in enumerate(header):
        positions.setdefault(loose(cell), []).append(index)

    asked: dict[int, str] = {}
    for name in names:
        similar = positions.get(loose(name), [])
        found = [index for index in similar if header[index] == name] or similar
        if not found:
            raise unknown_column(name, [cell for cell in header if cell], "the file")
        if len(found) > 1:
            raise PanelError(
                f"Columns {found[0] + 1} and {found[1] + 1} of the file are both named {name!r}. "
                "Rename or remove one."
            )
        if found[0] in asked:
            raise PanelError(f"{asked[found[0]]!r} and {name!r} name the same column of the file.")
        asked[found[0]] = name

    taken = set(names)
    result = []
    for index, cell in enumerate(header):
        name = asked.get(index, cell or f"column {index + 1}")
        while index not in asked and name in taken:
            name = f"{name} ({index + 1})"
        if cell and name != cell:
            notes.append(f"Column {cell!r} was read as {name!r}.")
        taken.add(name)
        result.append(name)
    return result
