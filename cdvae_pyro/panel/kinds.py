"""How a user says what kind of treatment or outcome a column holds."""

from msgspec import Struct

Label = str | int | float | bool


class Arms(Struct, frozen=True, tag=True, repr_omit_defaults=True):
    """A treatment that is one of several arms, each with a label of its own.

    Parameters
    ----------
    column : str
    reference : label, optional
        The arm that the others are compared with. By default the first: in a categorical's own
        order, and otherwise in sorted order.
    """

    column: str
    reference: Label | None = None


class Dose(Struct, frozen=True, tag=True):
    """A treatment that is an amount. It may often be zero.

    Parameters
    ----------
    column : str
    """

    column: str


class Event(Struct, frozen=True):
    """An outcome that happens at most once, and ends the record: 1 in that row, and 0 before.

    Parameters
    ----------
    column : str
    """

    column: str


#: One treatment. A bare name is a column with two values.
Kind = str | Arms | Dose


def column_of(kind: Kind) -> str:
    """The name of a treatment's column."""
    return kind if isinstance(kind, str) else kind.column
