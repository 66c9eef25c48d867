"""Which column of a table plays which role."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np

from cdvae_pyro.errors import PanelError
from cdvae_pyro.panel.kinds import Arms, Dose, Event, Kind, Label, column_of
from cdvae_pyro.panel.limits import MAX_COVARIATE_COLUMNS

#: The known chance of treatment as a column or a number, or one of those for each arm by its label.
Probability = str | float | dict[str, str | float]


@dataclass(frozen=True)
class Columns:
    """The names of a panel's columns, and the treatment label that means treated.

    ``Panel(other_frame, **dataclasses.asdict(columns))`` reads another table the same way.
    """

    unit: str
    time: str
    treatment: Kind | tuple[Kind, ...]
    outcome: str
    covariates: tuple[str, ...] = ()
    exposure: str | None = None
    treated: Label | None = None
    #: What the design fixed. Its columns precede a row's treatment, and are its last covariates.
    probability: Probability | None = None
    available: str | None = None
    cluster: str | None = None
    ends: str | None = None
    #: Whether the outcome is an event. A panel settles that, if its user did not.
    event: bool | None = None

    @classmethod
    def named(
        cls,
        unit: str,
        time: str,
        treatment: Kind | Sequence[Kind],
        outcome: str | Event,
        covariates: Iterable[str] | None,
        exposure: str | None,
        treated: Label | None,
        probability: Any,
        available: str | None,
        cluster: str | None,
        ends: str | Event | None,
        event: bool | None,
    ) -> Self:
        """Build from a user's arguments, and refuse roles that clash."""
        if event not in (None, True, False) or (isinstance(outcome, Event) and event is False):
            raise PanelError("event= takes True or False, and is not needed with Event(column).")
        if isinstance(outcome, Event):
            outcome, event = outcome.column, True
        if event and (ends is not None or exposure is not None):
            raise PanelError(
                f"The outcome {outcome!r} is an event, which takes neither ends= nor exposure=. "
                "For two kinds of event, make their union the outcome."
            )
        if covariates is None:
            covariates = ()
        elif isinstance(covariates, str) or not isinstance(covariates, Iterable):
            covariates = (covariates,)
        elif isinstance(covariates, set | frozenset):
            # A set's order differs between processes, and the fit would differ with it.
            covariates = sorted(covariates, key=str)
        given = treatment if isinstance(treatment, list | tuple) else [treatment]
        if not (kinds := tuple(map(_kind, given))):
            raise PanelError("treatment= names no column.")
        if treated is not None and not any(isinstance(kind, str) for kind in kinds):
            raise PanelError(
                "treated= is for a column with two values. To name the arm that others are "
                "compared with, write Arms(column, reference=...)."
            )
        columns = cls(
            _name("unit", unit),
            _name("time", time),
            kinds if len(kinds) > 1 else kinds[0],
            _name("outcome", outcome),
            tuple(_name("covariates", name) for name in covariates),
            None if exposure is None else _name("exposure", exposure),
            _label(treated),
            None if probability is None else _probability(probability, kinds),
            None if available is None else _name("available", available),
            None if cluster is None else _name("cluster", cluster),
            None
            if ends is None
            else _name("ends", ends.column if isinstance(ends, Event) else ends),
            event,
        )
        others = (name for name in columns.covariates if name not in columns.design)
        columns = replace(columns, covariates=(*others, *columns.design))
        check_covariate_width(len(columns.covariates))
        columns._check_roles()
        return columns

    @property
    def kinds(self) -> tuple[Kind, ...]:
        """Each treatment, as it was given."""
        return self.treatment if isinstance(self.treatment, tuple) else (self.treatment,)

    @property
    def treatments(self) -> tuple[str, ...]:
        """The name of each treatment's column."""
        return tuple(map(column_of, self.kinds))

    @property
    def title(self) -> str:
        """The treatments in words."""
        return " and ".join(self.treatments)

    @property
    def design(self) -> dict[str, str]:
        """The role of each column that the design fixed."""
        return {name: role for role, name in self._designed()}

    @property
    def ending(self) -> str | None:
        """The column of any event that ends a record."""
        return self.outcome if self.event else self.ends

    @property
    def about(self) -> str:
        """Whom results are about."""
        return "all units" if self.ending is None else f"units that {self.ending!r} has not ended"

    def for_new_units(self, labels: Mapping[str, Sequence[str]]) -> Self:
        """These roles without their reference arms, which a few units may not have.

        Under ``available`` the reference is what unavailable rows get, so it is spelled out.
        """
        kinds = tuple(
            Arms(k.column, self.available and labels[k.column][0]) if isinstance(k, Arms) else k
            for k in self.kinds
        )
        return replace(self, treatment=kinds if len(kinds) > 1 else kinds[0])

    @property
    def names(self) -> tuple[str, ...]:
        """Every column in use, once each."""
        cluster = [] if self.cluster is None else [self.cluster]  # It may have another role too.
        return tuple(dict.fromkeys([*(name for _, name in self._roles()), *cluster]))

    def _roles(self) -> list[tuple[str, str]]:
        roles = [
            ("the unit", self.unit),
            ("the time", self.time),
            *(("the treatment", name) for name in self.treatments),
            ("the outcome", self.outcome),
        ]
        if self.exposure is not None:
            roles.append(("the exposure", self.exposure))
        if self.ends is not None:
            roles.append(("the end", self.ends))
        roles += [(f"the {role}", name) for role, name in self._designed()]
        design = self.design
        return roles + [("a covariate", name) for name in self.covariates if name not in design]

    def _designed(self) -> list[tuple[str, str]]:
        given = self.probability
        sources = dict.fromkeys(given.values() if isinstance(given, dict) else [given])
        found = [*(("probability", name) for name in sources), ("availability", self.available)]
        return [(role, name) for role, name in found if isinstance(name, str)]

    def _check_roles(self) -> None:
        taken: dict[str, str] = {}
        for role, name in self._roles():
            earlier = taken.get(name)
            if earlier == role:
                raise PanelError(
                    f"{role.split()[1].capitalize()} {name!r} is listed twice. List it once."
                )
            if earlier is not None and (earlier, role) != ("the time", "a covariate"):
                raise PanelError(
                    f"Column {name!r} is given as both {earlier} and {role}. Give it one role."
                )
            taken[name] = role


def check_covariate_width(width: int) -> None:
    """Refuse more covariate columns than the limit."""
    if width > MAX_COVARIATE_COLUMNS:
        raise PanelError(
            f"The covariates make {width:,} columns, counting one for each level of a "
            f"categorical; the limit is {MAX_COVARIATE_COLUMNS:,}. Name fewer, or merge levels."
        )


def loose(name: str) -> str:
    """Return a column's name without its spaces, underscores and letter case."""
    return re.sub(r"[\s_\ufeff\u200b]", "", unicodedata.normalize("NFKC", name)).casefold()


def unknown_column(name: str, present: Sequence[str], source: str = "the table") -> PanelError:
    """Return the error for a column that is not there, with the closest name that is."""
    by_spelling = {loose(other): other for other in present}
    closest = difflib.get_close_matches(loose(name), by_spelling, n=1)
    hint = f"Did you mean {by_spelling[closest[0]]!r}? " if closest else ""
    return PanelError(
        f"There is no column {name!r} in {source}. {hint}Its columns are {listed(present, 12)}."
    )


def listed(values: Sequence[object], most: int = 5) -> str:
    """Return the first few values, quoted and cut to a length that suits a message."""
    shown = ", ".join(quoted(value) for value in values[:most])
    return shown if len(values) <= most else f"{shown} and {len(values) - most:,} more"


def quoted(value: object) -> str:
    """Return a value in quotes, on one line, and cut if it is long."""
    text = str(value)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def _name(role: str, name: object) -> str:
    if not isinstance(name, str | int | np.integer):
        raise PanelError(f"{role}= takes column names, and was given a {type(name).__name__}.")
    return str(name)


def _kind(kind: object) -> Kind:
    if isinstance(kind, Arms):
        return Arms(_name("Arms' column", kind.column), _label(kind.reference, "reference"))
    return (
        Dose(_name("Dose's column", kind.column))
        if isinstance(kind, Dose)
        else _name("treatment", kind)
    )


def _probability(given: object, kinds: tuple[Kind, ...]) -> Probability:
    def one(source: object) -> str | float:
        if isinstance(source, str):
            return source
        if not isinstance(source, Real) or not 0 < float(source) < 1:
            raise PanelError(
                f"probability= takes a column, or a number above 0 and below 1, "
                f"not {quoted(source)}."
            )
        return float(source)

    if len(kinds) > 1 or isinstance(kinds[0], Dose):
        raise PanelError(
            "probability= is for one treatment with two values or several arms. For a factorial "
            "design, make each combination an arm."
        )
    if not isinstance(kinds[0], Arms):
        return one(given)
    if not isinstance(given, Mapping) or not given:
        raise PanelError(
            "For arms, give each one's probability, as in probability={'A': 0.5, 'B': 'chance_b'}."
        )
    return {str(label): one(source) for label, source in given.items()}


def _label(treated: object, argument: str = "treated") -> Label | None:
    if isinstance(treated, np.generic):
        treated = treated.item()
    if treated is None or isinstance(treated, Label):
        return treated
    raise PanelError(f"{argument}= takes one label, and was given {quoted(treated)}.")
