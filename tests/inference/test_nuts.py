from dataclasses import replace

import numpy as np
import pytest

import cdvae_pyro as cp
from cdvae_pyro.inference import nuts


@pytest.mark.filterwarnings("ignore:NUTS has not mixed")
@pytest.mark.parametrize("family", ["normal", "poisson"])
def test_the_variational_fit_agrees_with_nuts(family, family_frame, as_panel, monkeypatch):
    monkeypatch.setattr(nuts, "WARMUP", 25)
    monkeypatch.setattr(nuts, "SAMPLES", 70)
    panel = as_panel(family_frame(family, 60, 8))
    exact = cp.MixedEffects(family, random_slopes=[]).fit(panel, method="nuts")
    variational = replace(exact, samples=None)
    assert "NUTS" in repr(exact) and "NUTS" not in repr(variational)

    terms = ["x1", "treatment", "treatment:x1", "outcome lag 1", "outcome lag 2"]
    tables = [fit.coefficients().loc[terms] for fit in (variational, exact)]
    effects = [fit.ite(panel, draws=280).summary() for fit in (variational, exact)]
    for found, reference in (tables, effects):
        assert np.mean(abs(found["mean"] - reference["mean"]) / reference["sd"]) < 0.5
        assert np.mean(found["sd"] / reference["sd"]) == pytest.approx(1, abs=0.3)


def test_a_panel_too_large_for_nuts_is_refused_before_training(family_frame, as_panel, monkeypatch):
    monkeypatch.setattr(cp.MixedEffects, "decoder", lambda *_: pytest.fail("training began"))
    panel = as_panel(family_frame("normal", nuts.MOST_ROWS // 10 + 1, 10))
    with pytest.raises(cp.LimitError, match="NUTS takes at most"):
        cp.MixedEffects().fit(panel, method="nuts")
