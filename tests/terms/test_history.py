import numpy as np
import pytest
import torch
from torch.testing import assert_close

from cdvae_pyro.terms.history import History, Memory
from cdvae_pyro.terms.treatment import Column, Treatment

NAN, MEMORY = np.nan, 24
CODE = Treatment((Column("w", ("0", "1"), True, None),), (((0, 1),),), (0.5,), (0.5, 0.5)).code


def test_a_history_holds_what_came_before_and_skips_blanks():
    history = History.of(
        covariates=torch.tensor([[[1.0], [2.0], [3.0], [4.0], [5.0]]]),
        code=CODE(torch.tensor([[1, 0, NAN, 1, 0]])),
        signal=torch.tensor([[NAN, 10, 20, NAN, 40]]),
        elapsed=torch.tensor([[1.0, 1, 3, 1, 2]]),
        trend=torch.zeros(1, 5),
        memory=Memory(MEMORY, 2, torch.eye(1)),
    ).map(lambda field: field[0])
    assert history.outcomes.tolist() == [[0, 0], [0, 0], [10, 10], [20, 10], [20, 10]]
    assert history.seen.tolist() == [0, 0, 1, 2, 2]
    assert history.outcome_age.tolist() == [1, 1, 3, 1, 3]
    assert history.treatments[-1, 0, :5].tolist() == [1, 0, -1, 1, 0]
    assert history.components[-1, 0, :5].tolist() == [4, 3, 2, 1, 1]
    assert history.arm_totals[-1].tolist() == [1, 0, 10, 0]


@pytest.mark.parametrize("lags", [1, 3])
def test_advancing_row_by_row_equals_reading_whole_records(lags):
    generator, shape = torch.Generator().manual_seed(0), (12, MEMORY + 5)

    def uniform(*size):
        return torch.rand(size, generator=generator)

    covariates, memory = uniform(*shape, 3), Memory(MEMORY, lags, uniform(3, 2))
    treatment = CODE(uniform(*shape).round().masked_fill(uniform(*shape) < 0.2, NAN))
    signal = uniform(*shape).masked_fill(uniform(*shape) < 0.4, NAN)
    signal = signal.masked_fill(uniform(*shape) < 0.2, -np.inf)
    elapsed, trend = (3 * uniform(*shape)).ceil(), uniform(*shape)
    whole = History.of(covariates, treatment, signal, elapsed, trend, memory)

    history = whole.map(lambda field: field[:, 0])
    for t in range(1, shape[1]):
        moved = history.advance(
            treatment[:, t - 1], signal[:, t - 1], elapsed[:, t], trend[:, t], memory
        )
        history = History(**vars(moved) | {"covariates": covariates[:, t]})
        assert_close(vars(history), {name: field[:, t] for name, field in vars(whole).items()})
