import os
import socket
import subprocess
import sys

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

SCRIPT = """
import os, sys
import numpy as np
import cdvae_pyro as cp

panel = cp.simulate.mixed_linear(200, 12).panel
fit = cp.MixedEffects().fit(panel)
summary = fit.ite(panel).summary()
np.savez(
    os.path.join(sys.argv[1], os.environ["RANK"]),
    mean=summary["mean"],
    sd=summary["sd"],
    loss=fit.history.loss,
    ranks=cp.inference.ranks.Ranks.join().size,
)
"""


def test_two_ranks_end_with_one_fit_and_it_matches_a_single_process(linear, mixed_fit, tmp_path):
    script = tmp_path / "fit.py"
    script.write_text(SCRIPT)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    run = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options, script, tmp_path],
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.returncode == 0, run.stderr[-3000:]

    first, second = (dict(np.load(tmp_path / f"{rank}.npz")) for rank in range(2))
    assert first["ranks"] == 2
    for name in first:
        assert_array_equal(first[name], second[name])
    alone = mixed_fit.ite(linear.panel).summary()
    assert_allclose(first["loss"][:20], mixed_fit.history.loss[:20], atol=0.02)
    assert np.mean(abs(first["mean"] - alone["mean"]) / alone["sd"]) < 0.1
    assert_allclose(first["sd"].mean(), alone["sd"].mean(), rtol=0.03)
