"""The strategies that reports show unasked."""

from typing import Any

import numpy as np

from cdvae_pyro.arguments import MOST_STEPS
from cdvae_pyro.queries.strategies.steps import Steps
from cdvae_pyro.terms import Records
from cdvae_pyro.terms.contrasts import OBSERVED, Contrast

#: Where treatment changes, few units keep to one for longer than this.
USUAL_STEPS = 6
#: Two plans, by their names.
Pair = dict[str, Any]


def throughout(records: Records, contrast: Contrast, horizon: int | None) -> Pair:
    """Each side of a contrast at every step, from the first at which units differ in treatment."""
    steps, encoding = Steps.of(records), records.encoding
    values = encoding.treatment.split(steps.treatment).numpy()
    taken = [values[rows[rows >= 0]] for rows in steps.rows.T if (rows >= 0).sum() > 1]
    waiting = int(np.argmax([np.ptp(own, axis=0).any() for own in taken] or [np.False_]))
    most = MOST_STEPS if encoding.fixed or encoding.columns.event else waiting + USUAL_STEPS
    count, since = horizon or max(min(len(taken), most), 1), f"from step {waiting + 1} on"
    return {
        f"{name} {since if waiting else 'throughout'}": ([OBSERVED] * waiting + [side] * count)[
            :count
        ]
        for name, side in zip(contrast.names, contrast.asked.values(), strict=True)
    }
