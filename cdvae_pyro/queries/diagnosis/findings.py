"""What a diagnosis consists of."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from cdvae_pyro.queries.diagnosis import picture

Level = Literal["ok", "note", "serious"]
#: A finding but for its name.
Verdict = tuple[Level, str, dict[str, float]]
#: The p-value below which a test is reported as a finding.
SIGNIFICANCE = 0.005


@dataclass(frozen=True)
class Finding:
    """The result of one check.

    Attributes
    ----------
    name
        ``"overlap"``, ``"balance"``, ``"latent"``, ``"convergence"``, ``"calibration"``,
        ``"outliers"``, ``"heterogeneity"``, ``"drift"``, ``"confounding"`` or ``"placebo"``.
    level
        ``"ok"``, ``"note"``, or ``"serious"`` if effects may be wrong.
    text
        What was found and what to do about it.
    numbers
        The figures behind it.
    """

    name: str
    level: Level
    text: str
    numbers: dict[str, float]

    def __str__(self) -> str:
        return textwrap.fill(
            f"[{self.level}] {self.name}: {self.text}", 96, subsequent_indent="    "
        )


@dataclass(frozen=True)
class Run:
    """How training went."""

    seed: int
    units: int
    rows: int
    #: ``"converged"``, ``"step limit"`` or ``"interrupted"``.
    stopped: str
    #: If lasting confounding was weighed: the chance that there is any, unless that was assumed,
    #: and from 0 to 1 how far the design can tell it from an effect.
    chance: float | None = None
    separable: float | None = None
    #: The serious findings of a diagnosis on the training panel.
    serious: tuple[Finding, ...] = ()

    @property
    def inseparable(self) -> bool:
        """Whether lasting confounding was weighed, and the design could not tell."""
        return self.separable is not None and self.separable < 0.5


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """Findings about a fit. Print it, iterate over it, or look one up: ``diagnosis["overlap"]``.

    Attributes
    ----------
    rows : pandas.DataFrame
        For each complete row that was checked: ``treatment``, out-of-fold ``propensity``,
        ``supported``, and ``pit``, the outcome's rank within its held-out prediction.
    balance : pandas.DataFrame
        Standardised differences between the arms, ``before`` and ``after`` overlap weighting.
    activity : pandas.Series
        For each principal direction of u, the share of its variance that records reveal.
    history : pandas.DataFrame
        The fit's training history.
    """

    findings: tuple[Finding, ...]
    rows: pd.DataFrame
    balance: pd.DataFrame
    activity: pd.Series
    history: pd.DataFrame

    @property
    def serious(self) -> tuple[Finding, ...]:
        """The findings that put the effects in doubt."""
        return tuple(finding for finding in self if finding.level == "serious")

    def to_frame(self) -> pd.DataFrame:
        """One row per finding."""
        return pd.DataFrame([vars(finding) for finding in self]).set_index("name")

    def plot(self, axes: np.ndarray | None = None) -> np.ndarray:
        """Draw overlap, balance, calibration and latent activity, on four axes."""
        return picture.draw(self.rows, self.balance, self.activity, self.to_frame()["level"], axes)

    def __iter__(self) -> Iterator[Finding]:
        return iter(self.findings)

    def __getitem__(self, name: str) -> Finding:
        return {finding.name: finding for finding in self}[name]

    def __repr__(self) -> str:
        return "\n".join(map(str, self))
