"""Finished cells, one JSON file each, so that a run can resume."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd

CACHE = Path(__file__).parent / "cache"


def _folder(quick: bool) -> Path:
    return CACHE / ("quick" if quick else "full")


@dataclass(frozen=True)
class Cell:
    """One method on one draw of one scenario."""

    method: str
    scenario: str
    seed: int
    quick: bool = False

    @property
    def path(self) -> Path:
        return _folder(self.quick) / f"{self.scenario}-{self.method}-{self.seed}.json"

    def read(self) -> dict[str, Any]:
        """The cell's results, or nothing if it has not run."""
        return json.loads(self.path.read_text()) if self.path.exists() else {}

    def write(self, results: dict[str, Any]) -> None:
        """Store results whole or not at all, so that an interrupted run leaves no half cell."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_suffix(".partial")
        partial.write_text(json.dumps(asdict(self) | results, indent=1))
        partial.replace(self.path)


def finished_cells(quick: bool) -> pd.DataFrame:
    """One row per finished cell."""
    paths = sorted(_folder(quick).glob("*.json"))
    return pd.DataFrame([json.loads(path.read_text()) for path in paths])
