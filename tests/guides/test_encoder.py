import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import cdvae_pyro as cp


class Pooling(cp.Encoder):
    def build(self, inputs, latent_dim):
        self.row = nn.Sequential(nn.Linear(inputs, 32), nn.SiLU(), nn.Linear(32, latent_dim))

    def forward(self, rows, mask):
        count = 1 + mask.sum(1, keepdim=True)
        return (self.row(rows) * mask[..., None]).sum(1) / count, count**-0.5


@pytest.mark.parametrize("guide", ["recurrent", Pooling()], ids=["recurrent", "own"])
def test_a_trained_encoder_tells_new_units_apart(guide, monkeypatch):
    monkeypatch.setattr("cdvae_pyro.inference.training.MOST_PHASES", 2)
    simulation = cp.simulate.mixed_linear(1000, 12)
    fit = cp.CDVAE(members=1, guide=guide).fit(simulation.panel)
    new = simulation.new_units(200)
    errors = {
        given: cp.metrics.rmse(fit.ite(new.panel, given).summary()["mean"], new.effect)
        for given in ("all", "past")
    }
    knowing_nothing_of_u = np.hypot(0.3, 0.5)
    assert errors["all"] < 0.75 * knowing_nothing_of_u
    assert errors["all"] < errors["past"] < 0.95 * knowing_nothing_of_u


def test_a_users_encoder_reads_only_the_past_when_told_to(sketch, family_frame, as_panel):
    frame, template = family_frame("normal"), Pooling()
    fit = sketch(cp.CDVAE(members=2, guide=template), as_panel(frame))
    changed = frame.assign(outcome=frame.outcome + 3 * (frame.time >= 4))
    before, after = (fit.ite(f, "past", draws=4).draws.values for f in (frame, changed))
    assert_allclose(after[:, frame.time <= 4], before[:, frame.time <= 4], atol=1e-6)
    assert not np.allclose(after, before, atol=1e-3)

    first, second = fit.guide.encoders
    assert not torch.equal(first.row[0].weight, second.row[0].weight)
    assert not list(template.parameters())
