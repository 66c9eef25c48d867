"""What a section is made of. Blocks hold plain text, which the template escapes."""

import base64
import io
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from cdvae_pyro.queries.diagnosis.findings import Finding

#: A table shows at most this many rows, and a cell this many characters.
MOST_LINES, LONGEST_CELL = 40, 200


@dataclass(frozen=True)
class Text:
    """A paragraph. Its ``style`` is ``"plain"``, ``"headline"`` or ``"unavailable"``."""

    kind: ClassVar[str] = "text"
    text: str
    style: str = "plain"


@dataclass(frozen=True)
class Findings:
    """The findings of a diagnosis, each with its level."""

    kind: ClassVar[str] = "findings"
    findings: tuple[Finding, ...]


@dataclass(frozen=True)
class Table:
    """Cells as text, and for each column whether it holds numbers."""

    kind: ClassVar[str] = "table"
    caption: str
    header: list[str]
    numeric: list[bool]
    lines: list[tuple[str, ...]]

    @classmethod
    def of(cls, caption: str, frame: pd.DataFrame) -> Self:
        """A frame's first rows, without its index."""
        if len(frame) > MOST_LINES:
            caption += f" (the first {MOST_LINES} of {len(frame):,})"
        columns = [column for _, column in frame.head(MOST_LINES).items()]
        cells = [[_clipped(text) for text in _texts(column)] for column in columns]
        numeric = [column.dtype.kind in "iuf" for column in columns]
        return cls(caption, list(map(str, frame.columns)), numeric, list(zip(*cells, strict=True)))


@dataclass(frozen=True)
class Picture:
    """A figure as a ``data:`` address."""

    kind: ClassVar[str] = "picture"
    caption: str
    address: str

    @classmethod
    def of(
        cls, caption: str, draw: Callable[[Any], object], grid: tuple[int, int] = (1, 1)
    ) -> Self:
        """Call ``draw`` with a grid of new axes, or with the only one."""
        figure = Figure((10, 3.6 * grid[0]), layout="constrained")
        svg = io.StringIO()
        # Text stays text, so the browser's fonts can show scripts that Matplotlib's lack.
        settings = {"svg.fonttype": "none", "svg.hashsalt": "", "text.usetex": False}
        with matplotlib.rc_context(settings), warnings.catch_warnings():  # type: ignore[arg-type]
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
            draw(figure.subplots(*grid))
            for ax in figure.axes:
                for artist in (*ax.collections, *ax.lines):
                    artist.set_rasterized(True)  # Thousands of points would take megabytes.
            figure.savefig(svg, format="svg", dpi=150, metadata={"Date": None})
        valid = re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f]", " ", svg.getvalue())  # XML forbids these.
        return cls(
            caption, f"data:image/svg+xml;base64,{base64.b64encode(valid.encode()).decode()}"
        )


Block = Text | Findings | Table | Picture


def number(value: float) -> str:
    """Three significant digits, or all those before the point."""
    if 1_000 <= abs(round(value, 0)) < 1e15:
        return f"{value:,.0f}"
    return f"{value:#.3g}".removesuffix(".") if value else "0"


def as_typed(column: pd.Series) -> pd.Series:
    """A column of the user's as text, so that a year or an id is not rounded or grouped."""
    return column.astype(str).where(column.notna(), "")


def _texts(column: pd.Series) -> list[str]:
    match column.dtype.kind:
        case "b":
            return ["yes" if value else "no" for value in column]
        case "i" | "u":
            return [f"{value:,}" for value in column]
        case "f":
            return ["" if np.isnan(value) else number(value) for value in column]
    return as_typed(column).tolist()


def _clipped(text: str) -> str:
    return text if len(text) <= LONGEST_CELL else f"{text[: LONGEST_CELL - 1]}…"
