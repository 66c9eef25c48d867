"""The section on whole strategies."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from cdvae_pyro import plots
from cdvae_pyro.queries.strategies.standard import headline
from cdvae_pyro.report.blocks import Block, Picture, Table, Text, number
from cdvae_pyro.report.subject import Subject

#: About how many steps a table shows, and how many the natural course is simulated for.
SHOWN_STEPS = 12
COLUMNS = ["estimate", "se", "lower", "upper", "plan", "versus", "followers", "supported", "model"]


def whole_strategies(subject: Subject) -> Iterator[Block]:
    """Each pair of plans from entry, and the natural course that the model must reproduce."""
    for names, table in subject.strategies.items():
        (last, warning), what = headline(table), "risk of" if table.attrs["risk"] else "mean"
        estimate, lower, upper = map(number, last[["estimate", "lower", "upper"]])
        yield Text(f"{estimate} (90% interval {lower} to {upper})", "headline")
        yield Text(
            f"This is the difference in the {what} {table.attrs['outcome']} at step {last.name}, "
            f"between {names[0]} and {names[1]}, had nobody dropped out. It is about "
            f"{table.attrs['about']}.{warning} The last column is the share of each answer that is "
            "left to the model."
        )
        draw = partial(plots.strategies, table, names)
        yield Picture.of("From entry", lambda axes: draw(axes=axes), (1, 2))  # noqa: B023
        shown = np.linspace(0, len(table) - 1, min(len(table), SHOWN_STEPS)).round().astype(int)
        yield Table.of("With 90% intervals", table.iloc[shown][COLUMNS].reset_index())
    course = subject.fit.natural_course(subject.sample, min(len(table), SHOWN_STEPS))
    caption = "Left to itself, the model should do what really happened."
    yield Picture.of(caption, lambda ax: plots.natural_course(course, ax=ax))
