import pytest

import cdvae_pyro as cp


@pytest.mark.parametrize(
    ("schedule", "betas"),
    [
        (cp.Cyclical(cycles=2), [0, 0.5, 1, 1, 0, 0.5, 1, 1, 1, 1]),
        (cp.Cyclical(cycles=2, ramp=1), [0, 0.25, 0.5, 0.75, 0, 0.25, 0.5, 0.75, 1, 1]),
        (cp.Monotone(), [0, 0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 1, 1]),
        (cp.Constant(), [1] * 10),
    ],
)
def test_a_schedule_has_its_shape_and_ends_at_one(schedule, betas):
    assert [schedule(step / 8) for step in range(10)] == betas


@pytest.mark.parametrize("settings", [{"cycles": 0}, {"ramp": 0}, {"ramp": 1.5}])
def test_an_impossible_cycle_is_refused(settings):
    with pytest.raises(cp.SettingError):
        cp.Cyclical(**settings)
