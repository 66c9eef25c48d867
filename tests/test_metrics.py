import numpy as np
import pytest

from cdvae_pyro import metrics
from cdvae_pyro.errors import SettingError

TRUTH = [1.0, 2.0, 3.0, 4.0]
ESTIMATE = [2.0, 2.0, 0.0, 4.0]  # errors 1, 0, −3, 0


def test_scores_equal_their_values_by_hand():
    assert metrics.ate_error(ESTIMATE, TRUTH) == 0.5
    assert metrics.mae(ESTIMATE, TRUTH) == 1.0
    assert metrics.rmse(ESTIMATE, TRUTH) == pytest.approx(np.sqrt(2.5))
    assert metrics.excess_error(ESTIMATE, TRUTH, bayes=[1, 2, 3, 6]) == pytest.approx(1.5)


def test_coverage_counts_both_ends_and_both_kinds_of_miss():
    assert metrics.coverage([1, 0, 3.5, 0], [5, 2, 9, 3.9], TRUTH) == 0.5


@pytest.mark.parametrize(
    ("estimate", "truth", "message"),
    [
        (np.ones((4, 1)), TRUTH, "one shape"),
        (ESTIMATE, [1, np.nan, 3, 4], "truth is empty or has blanks"),
        ([], [], "estimate is empty"),
    ],
)
def test_rows_that_cannot_be_scored_are_refused(estimate, truth, message):
    with pytest.raises(SettingError, match=message):
        metrics.rmse(estimate, truth)
