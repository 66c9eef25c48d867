import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import cdvae_pyro as cp
from cdvae_pyro.inference.minibatches import Minibatches
from cdvae_pyro.inference.ranks import Ranks
from cdvae_pyro.likelihoods.links import LINKS
from cdvae_pyro.terms.records import Records

NAN, REAL = np.nan, LINKS["real"]
FRAME = pd.DataFrame(
    {
        "unit": ["a"] * 4 + ["b"] * 3,
        "time": [0, 2, 4, 10, 2, 4, 6],
        "treatment": [0, NAN, 1, 1, 1, 0, NAN],
        "outcome": [1.0, 2.0, NAN, 5.0, 3.0, 0.0, NAN],
        "x": [1.0, NAN, 4.0, 2.0, NAN, 8.0, 0.0],
        "x_kind": ["p", "q", "r", "p", "q", "q", "q"],
    }
)


@pytest.fixture(scope="module")
def records(as_panel):
    return Records.learn(as_panel(FRAME), REAL, 2)


def test_a_blank_treatment_is_not_zero_and_a_blank_outcome_is_not_dropout(records):
    batch = records.batch(np.arange(2))
    assert batch.present.tolist() == [[1, 1, 1, 1], [1, 1, 1, 0]]
    assert batch.assigned.tolist() == [[1, 0, 1, 1], [1, 1, 0, 0]]
    assert batch.observed.tolist() == [[1, 0, 0, 1], [1, 1, 0, 0]]
    assert batch.previous_treatment[0, :, 0].tolist() == [0, -1, 0, 1]
    assert all(field.isfinite().all() for field in vars(batch).values())


def test_gaps_are_counted_in_typical_steps_and_periods_are_shared(as_panel):
    # A time is a period of its own only if several units have it.
    crowd = pd.concat(FRAME.assign(unit=FRAME.unit + copy) for copy in "123")
    encoding = Records.learn(as_panel(crowd), REAL, 2).encoding
    records = Records.encode(as_panel(FRAME), encoding)
    assert records.elapsed.tolist() == [1, 1, 1, 3, 1, 1, 1]
    assert records.period.tolist() == [0, 1, 2, 4, 1, 2, 3]
    assert_allclose(records.trend, FRAME.time / 5 - 1, atol=1e-6)


def test_months_of_unequal_length_are_one_step_each(as_panel):
    months = pd.Timestamp("2021-01-01") + FRAME.time.map(lambda t: pd.DateOffset(months=t // 2))
    records = Records.learn(as_panel(FRAME.assign(time=list(months))), REAL, 2)
    assert records.elapsed.tolist() == [1, 1, 1, 3, 1, 1, 1]


def test_a_blank_covariate_is_carried_forward_within_its_unit_and_flagged(records):
    covariate, span = records.encoding.spans()[0]
    assert_allclose(
        covariate.raw(records.covariates[:, span])[:, 0], [1, 1, 4, 2, 3, 8, 0], atol=1e-6
    )
    assert_array_equal(records.covariates[:, span.stop], FRAME.x.isna())


def test_another_panel_is_read_with_the_training_scales_and_levels(records, as_panel):
    alone = Records.encode(as_panel(FRAME[FRAME.unit == "b"]), records.encoding)
    assert_allclose(alone.batch(np.arange(1)).inputs, records.batch(np.array([1])).inputs)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (FRAME.assign(x_kind="s"), "'s' in .* never saw"),
        (FRAME.assign(x="text"), "held numbers in training"),
        (FRAME.drop(columns="x"), r"needs the covariates \['x'\]"),
        (FRAME.assign(time=pd.to_datetime(FRAME.time, unit="D")), "kind 'date'"),
    ],
)
def test_a_panel_unlike_the_training_one_is_refused(changed, message, records, as_panel):
    with pytest.raises(cp.PanelError, match=message):
        Records.encode(as_panel(changed), records.encoding)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [("outcome", 3.0, "'outcome' never varies"), ("x", NAN, "'x' is blank in every row")],
)
def test_a_column_with_nothing_in_it_is_refused(column, value, message, as_panel):
    with pytest.raises(cp.PanelError, match=message):
        Records.learn(as_panel(FRAME.assign(**{column: value})), REAL, 2)


def test_a_covariate_far_from_zero_keeps_its_digits(records, as_panel):
    shifted = Records.learn(as_panel(FRAME.assign(x=FRAME.x + 1e9)), REAL, 2)
    assert_allclose(shifted.covariates, records.covariates, atol=1e-5)


@pytest.fixture(scope="module")
def lopsided(family_frame, as_panel):
    long = family_frame("normal", 1, 5000).assign(unit=-1)
    return Records.learn(as_panel(pd.concat([long, family_frame("normal", 2000, 5)])), REAL, 2)


def test_one_long_unit_does_not_pad_the_rest(lopsided):
    chunks = list(lopsided.chunks(4000))
    assert_array_equal(np.sort(np.concatenate(chunks)), np.arange(2001))
    assert sum(lopsided.batch(units).shape.numel() for units in chunks) == len(lopsided.panel)


def test_minibatches_are_unpadded_and_count_every_unit_alike(lopsided):
    minibatches, counted = Minibatches(lopsided, 1000, 1), np.zeros(2001)
    for step in range(400):
        units, batch, share = minibatches.draw(0, step, Ranks())
        assert torch.all(batch.present)
        np.add.at(counted, units, share / 400)
    assert counted[0] == pytest.approx(1, abs=0.2)
    assert counted[1:].mean() == pytest.approx(1, abs=0.1)
