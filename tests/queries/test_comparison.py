import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import cdvae_pyro as cp


def fitted(families, panel):
    return {name: cp.MixedEffects(name, 2, random_slopes=[]).fit(panel) for name in families}


@pytest.mark.parametrize(
    ("generating", "rival"),
    [
        ("student_t", "normal"),
        ("negative_binomial", "poisson"),
        ("zero_inflated_poisson", "poisson"),
    ],
)
def test_a_family_that_misses_the_tails_is_clearly_behind(
    generating, rival, family_frame, as_panel
):
    panel = as_panel(family_frame(generating, 150, 10))
    table = cp.compare(fitted([rival, generating], panel), panel)
    assert list(table.index) == [generating, rival]
    assert table.difference[rival] < -2 * table.difference_se[rival]


@pytest.mark.parametrize(
    ("generating", "rival"), [("normal", "student_t"), ("poisson", "negative_binomial")]
)
def test_a_needlessly_wide_family_does_not_win(generating, rival, family_frame, as_panel):
    panel = as_panel(family_frame(generating, 150, 10))
    own = cp.compare(fitted([rival, generating], panel), panel).loc[generating]
    assert own.difference >= -2 * own.difference_se


def test_densities_are_all_in_the_outcomes_own_units(family_frame, as_panel):
    # With little noise the three families nearly coincide, so any lost Jacobian stands out.
    frame = family_frame("normal", 80, 8)
    frame["outcome"] = 1000 + 50 * frame.outcome
    table = cp.compare(fitted(["normal", "lognormal", "gamma"], as_panel(frame)), frame)
    knowing_u = stats.norm(1000 + 50 * frame.eta, 20).logpdf(frame.outcome).mean()
    assert (table.elpd / table.rows).between(knowing_u - 0.35, knowing_u).all()
    assert table.difference.min() / len(frame) > -0.05


def test_the_table_sums_row_densities_and_clusters_them_by_unit(mixed_fit, cdvae_fit, linear):
    frame = linear.frame.assign(outcome=linear.frame.outcome.mask(linear.frame.index % 9 == 0))
    frame = frame.sample(frac=1, random_state=0)
    fits = {"mixed": mixed_fit, "cdvae": cdvae_fit}
    table = cp.compare(fits, frame)
    best, other = (fits[name].log_density(frame).groupby(frame.unit).sum() for name in table.index)
    behind = other - best
    expected = [other.sum(), 200**0.5 * other.std(), behind.sum(), 200**0.5 * behind.std()]
    assert_allclose(table.iloc[1], [*expected, frame.outcome.count()])
    assert table.difference.iloc[0] == 0 > table.difference.iloc[1]


def test_a_unit_is_scored_by_the_member_that_never_saw_it(linear, sketch):
    fit = sketch(cp.MixedEffects(), linear.panel)
    before = fit.log_density(linear.panel)
    fit.model.decoder.baseline.weight.data[2, 0] += 1
    moved = (fit.log_density(linear.panel) != before).groupby(linear.frame.unit).any()
    assert np.array_equal(moved, linear.panel.folds(5) == 2)


def test_fits_that_cannot_be_ranked_are_refused(family_frame, as_panel, sketch):
    frame = family_frame("poisson")
    panel = as_panel(frame)
    normal = sketch(cp.MixedEffects("normal"), panel)
    for other, message in (
        (sketch(cp.MixedEffects("poisson"), panel), "density cannot be ranked against a prob"),
        (sketch(cp.MixedEffects("normal", 3), panel), "one number of members"),
        (sketch(cp.MixedEffects(), as_panel(frame, outcome="eta")), "different outcomes"),
        (cp.MixedEffects(), "Pass the fits by name"),
    ):
        with pytest.raises(cp.SettingError, match=message):
            cp.compare({"normal": normal, "other": other}, panel)
