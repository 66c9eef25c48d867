"""The steps of a fit, which are the same for every model."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from cdvae_pyro.data.panel import Panel
from cdvae_pyro.data.tensors.encoding import Encoding
from cdvae_pyro.data.tensors.records import Records
from cdvae_pyro.data.tensors.spikes import refuse_spikes
from cdvae_pyro.errors import PanelError, SettingError
from cdvae_pyro.inference.checkpoints import Checkpoint
from cdvae_pyro.inference.ensemble import Ensemble
from cdvae_pyro.inference.last_layer import fit_last_layer
from cdvae_pyro.inference.ranks import Ranks
from cdvae_pyro.inference.seeding import check_seed, seeded
from cdvae_pyro.inference.training import Objective, Trainer
from cdvae_pyro.likelihoods import LIKELIHOODS, Likelihood, Normal, check_family
from cdvae_pyro.models.dynamics import Dynamics
from cdvae_pyro.precision import methods_in_float32
from cdvae_pyro.results.arguments import check_draws, check_whole
from cdvae_pyro.results.draws import Draws, row_labels
from cdvae_pyro.results.fit import Fit, Run
from cdvae_pyro.results.prior import prior_outcomes
from cdvae_pyro.results.support import CommonSupport

Part = TypeVar("Part")
MOST_MEMBERS = 20
#: The diagnosis that every fit runs on itself looks at about this many rows.
SELF_CHECK_ROWS = 20_000


def resolve(setting: str, value: Any, named: Mapping[str, Callable[[], Part]], base: type) -> Part:
    """The part that a name stands for, or the user's own object."""
    if isinstance(value, str) and value in named:
        return named[value]()
    if isinstance(value, type) or not isinstance(value, base):
        own = f"an instance of {base.__name__}"
        raise SettingError(f"{setting} must be one of {list(named)} or {own}, not {value!r}.")
    return value  # type: ignore[return-value]


@methods_in_float32
@dataclass(frozen=True, repr=False)
class Estimator:
    """Settings that every model has, and how it is fitted."""

    likelihood: str | Likelihood = "normal"
    members: int = 5

    def __post_init__(self) -> None:
        check_whole("members", self.members, 1, MOST_MEMBERS)
        check_family(self.family())
        self.objective()

    def family(self) -> Likelihood:
        """The likelihood as an object."""
        return resolve("likelihood", self.likelihood, LIKELIHOODS, Likelihood)

    def lags(self) -> int:
        """How many earlier outcomes a row's inputs hold."""
        raise NotImplementedError

    def objective(self) -> Objective:
        """What training minimises."""
        raise NotImplementedError

    def build(self, encoding: Encoding, members: int) -> Ensemble:
        """An untrained ensemble, drawn with torch's global generator."""
        raise NotImplementedError

    def fit(
        self,
        panel: Panel,
        *,
        seed: int = 0,
        progress: bool | None = None,
        device: str | torch.device = "cpu",
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> Fit:
        """Fit to a panel. Ctrl-C ends training early and returns the best state so far.

        Parameters
        ----------
        seed : int
            Governs every random choice.
        progress : bool, optional
            Whether to show a progress bar. By default, only in a terminal or a notebook.
        device : str or torch.device
            Where to train. The fit comes back on the CPU.
        checkpoint : path, optional
            A file in which training keeps its state. If it exists, training resumes from it.
        """
        return self._train(self._records(panel), seed, progress, device, checkpoint)

    def prior_predictive(self, panel: Panel, draws: int = 200, seed: int = 0) -> Draws:
        """Each row's outcome, one step ahead of its observed history, under the prior.

        The panel sets the scales, so nothing is fitted but the outcome's typical level, persistence
        and step. Rows are all marked supported, since support is learned in a fit.
        """
        check_draws(draws, seed)
        records = self._records(panel)
        build, scale = partial(self.build, records.encoding), records.encoding.outcome
        return Draws(
            f"{panel.columns.outcome} under the prior",
            row_labels(panel),
            np.ones(len(panel), dtype=bool),
            draws,
            partial(prior_outcomes, build, records, draws, seed),
            shift=scale.shift,
            scale=scale.scale,
        )

    def __repr__(self) -> str:
        changed = [f.name for f in fields(self) if getattr(self, f.name) != f.default]
        shown = dict.fromkeys(["likelihood", *changed])
        return f"{type(self).__name__}({', '.join(f'{n}={getattr(self, n)!r}' for n in shown)})"

    def _records(self, panel: Panel) -> Records:
        if not isinstance(panel, Panel):
            raise PanelError(
                f"Expected a Panel, not {type(panel).__name__}. Name the columns first: "
                "Panel(table, unit=..., time=..., treatment=..., outcome=..., covariates=[...])."
            )
        if len(np.unique(panel.treatment[panel.complete])) < 2:
            raise PanelError(
                f"Treatment {panel.columns.treatment!r} never varies among the rows that have an "
                f"outcome {panel.columns.outcome!r}, so no effect can be learned."
            )
        if type(self.family()) is Normal:
            refuse_spikes(panel)
        return Records.learn(panel, self.family().support, self.lags())

    def _train(
        self,
        records: Records,
        seed: int,
        progress: bool | None,
        device: str | torch.device,
        checkpoint: str | os.PathLike[str] | None,
    ) -> Fit:
        check_seed(seed)
        panel, place = records.panel, _device(device)
        with seeded(seed):
            ensemble = self.build(records.encoding, self.members)
        _check_folds(panel, ensemble)
        ranks = Ranks.join()
        with torch.enable_grad():
            trainer = Trainer(
                ensemble, records, self.objective(), seed=seed, device=place, ranks=ranks
            )
            kept = None if checkpoint is None else Checkpoint(checkpoint, trainer, repr(self))
            if kept:
                kept.restore()
            stopped = trainer.run(progress, kept.write if kept else None)
        roots = fit_last_layer(trainer.best, records, ranks).cpu()

        ensemble.load_state_dict(trainer.best.ensemble.state_dict())
        ensemble = ensemble.cpu().eval()
        fit = Fit(
            estimator=self,
            encoding=records.encoding,
            ensemble=ensemble,
            roots=roots,
            support=CommonSupport.learn(records, ensemble.propensity),
            dynamics=Dynamics.learn(records),
            history=trainer.history(),
            run=Run(int(seed), panel.n_units, len(panel), stopped),
        )
        serious = fit.diagnosis_of(records, SELF_CHECK_ROWS, seed).serious
        return replace(fit, run=replace(fit.run, serious=serious))


def _check_folds(panel: Panel, ensemble: Ensemble) -> None:
    usable = np.logical_or.reduceat(panel.complete, panel.starts[:-1])
    folds = set(ensemble.folds(panel)[usable].tolist())
    if len(folds) < 2 or not folds & set(range(ensemble.model.members)):
        raise PanelError(
            f"Column {panel.columns.unit!r} has too few units with a treatment and an outcome "
            f"({usable.sum()}): each member must train on some and be checked on others."
        )


def _device(device: str | torch.device) -> torch.device:
    try:
        place = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise SettingError(f"device must be 'cpu' or 'cuda', not {device!r}.") from error
    if place.type == "cpu":
        return place
    if place.type != "cuda" or not torch.cuda.is_available():
        raise SettingError(f"The device {str(place)!r} is not available here; use device='cpu'.")
    own = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    return place if place.index is not None else torch.device("cuda", own)
