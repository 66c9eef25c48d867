"""The steps of a fit, which are the same for every model."""

import copy
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import partial
from typing import Any, ClassVar, Self, get_args

import numpy as np
import torch

from cdvae_pyro.arguments import check_choice, check_draws, check_seed, check_whole
from cdvae_pyro.errors import PanelError, SettingError
from cdvae_pyro.estimators.choice import suited_family
from cdvae_pyro.estimators.fit import Fit
from cdvae_pyro.inference.checkpoints import Checkpoint
from cdvae_pyro.inference.confounding import Confounding, weigh
from cdvae_pyro.inference.covariates import learn_transition
from cdvae_pyro.inference.ending import with_ending
from cdvae_pyro.inference.ensemble import Blueprint, Ensemble, Parts
from cdvae_pyro.inference.last_layer import fit_last_layer
from cdvae_pyro.inference.ranks import Ranks
from cdvae_pyro.inference.sharing import temper_propensity
from cdvae_pyro.inference.training import Objective, Stop, Trainer
from cdvae_pyro.likelihoods.base import Likelihood, check_family
from cdvae_pyro.likelihoods.families import LIKELIHOODS, Normal
from cdvae_pyro.likelihoods.links import LINKS
from cdvae_pyro.models.architecture import (
    Architecture,
    Bumps,
    Hidden,
    Linear,
    Logistic,
    Network,
    Reads,
)
from cdvae_pyro.models.transition import Transition
from cdvae_pyro.panel.design import check_complete
from cdvae_pyro.panel.panel import Panel
from cdvae_pyro.precision import methods_in_float32
from cdvae_pyro.queries.agreement import agree
from cdvae_pyro.queries.diagnosis.checks import diagnose
from cdvae_pyro.queries.diagnosis.findings import Run
from cdvae_pyro.queries.drawn import Drawn, by_row
from cdvae_pyro.queries.draws import Draws, row_labels
from cdvae_pyro.queries.posterior import Posterior
from cdvae_pyro.queries.prior import prior_chunks
from cdvae_pyro.queries.support import CommonSupport
from cdvae_pyro.seeding import seeded
from cdvae_pyro.terms import CHUNK_ROWS, Encoding, Records
from cdvae_pyro.terms import terms as t
from cdvae_pyro.terms.inputs import MANY_COLUMNS
from cdvae_pyro.terms.spikes import refuse_spikes
from cdvae_pyro.terms.treatment import check_varies

MOST_MEMBERS = 20
#: Where hidden layers clip their inputs, and the sizes in the propensity's :class:`Logistic`.
INPUT_BOUND, PROPENSITY_WIDTH, PROPENSITY_GAINS = 5.0, 12, (2, 8)
#: How far the history may move the log of a spread.
NOISE_RANGE = 1.5


def resolve[Part](
    setting: str, value: Any, named: Mapping[str, Callable[[], Part]], base: type
) -> Part:
    """The part that a name stands for, or the user's own object."""
    if isinstance(value, str) and value in named:
        return named[value]()
    if isinstance(value, type) or not isinstance(value, base):
        own = f"an instance of {base.__name__}"
        raise SettingError(f"{setting} must be one of {list(named)} or {own}, not {value!r}.")
    return value  # type: ignore[return-value]


def latest_inputs(encoding: Encoding) -> Reads:
    """The inputs that a recurrent network needs: x_t, w_t−1, y_t−1 and where the row stands."""
    now = t.Intercept, t.Covariates, t.NormalScores, t.OutcomeLags, t.Zeros
    where = t.Start, t.Timing, t.Trend
    return tuple(sorted(encoding.inputs.positions(*now, *where) + encoding.previous_treatment()))


def bumps(encoding: Encoding, knots: int, last: float) -> Bumps:
    """A curve from −``last`` to ``last`` in each continuous input, unless there are very many."""
    curved, places = encoding.inputs.continuous, tuple(np.linspace(-last, last, knots).tolist())
    width = 1.25 * last / (knots - 1)
    return Bumps(curved if len(curved) <= MANY_COLUMNS else (), places, width, height=3)


@methods_in_float32
@dataclass(frozen=True, repr=False)
class Estimator:
    """Settings that every model has, and how it is fitted."""

    likelihood: str | Likelihood = "auto"
    members: int = 5
    _: KW_ONLY
    confounding: Confounding = "auto"
    #: How many standard errors the mean of the effects may stray from the doubly robust average.
    LEASH: ClassVar[float] = math.inf
    #: Whether it trains again once it has found lasting confounding.
    RETRAINS: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_whole("members", self.members, 1, MOST_MEMBERS)
        check_family(self.family())
        check_choice("confounding", self.confounding, get_args(Confounding))
        if self.confounding == "lasting" and not self.solvable:
            raise SettingError('confounding="lasting" needs heads="linear" and guide="evidence".')
        self.objective()

    @property
    def solvable(self) -> bool:
        """Whether η is linear in u and the guide follows from it, so that either can be changed."""
        return self.parts().heads is None and self.parts().guide is None

    def family(self) -> Likelihood:
        """The likelihood as an object. Until a panel settles it, ``"auto"`` is the normal."""
        named: dict[str, type[Likelihood]] = {"auto": Normal, **LIKELIHOODS}
        return resolve("likelihood", self.likelihood, named, Likelihood)

    def lags(self) -> int:
        """How many earlier outcomes a row's inputs hold."""
        raise NotImplementedError

    def objective(self) -> Objective:
        """What training minimises."""
        raise NotImplementedError

    def parts(self) -> Parts:
        """The modules that these settings name."""
        return Parts(self.family())

    def without(self, covariate: str) -> Self:
        """These settings for a panel that lacks a covariate."""
        return self

    def decoder(self, encoding: Encoding) -> Network | Linear:
        """The decoder's architecture."""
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
        check_seed(seed)
        place, (self, records) = _device(device), self._settled(panel)
        blueprint = self._blueprint(records.encoding)
        with seeded(seed):
            ensemble = blueprint.build(self.members)
        _check_folds(panel, ensemble)
        ranks = Ranks.join()
        objective = self.objective()
        new_trainer = partial(
            Trainer, ensemble, records, objective, seed=seed, device=place, ranks=ranks
        )
        with torch.enable_grad():
            trainer = new_trainer()
            kept = None if checkpoint is None else Checkpoint(checkpoint, trainer, repr(self))
            if kept:
                kept.restore()
            stopped = trainer.run(progress, kept.write if kept else None)
        for propensity in (False, True):
            ensemble.take(trainer.best, propensity=propensity)
        run, ensemble = Run(int(seed), panel.n_units, len(panel), stopped), ensemble.cpu().eval()
        if records.shared_treatment > 1:
            temper_propensity(ensemble, records)
        if self.confounding != "none" and records.encoding.columns.event:
            run = replace(run, separable=0.0)  # All but a unit's last outcome are the same.
        elif self.confounding != "none" and self.solvable:
            ensemble.model.lasting, chance, separable = weigh(ensemble, records, self.confounding)
            blueprint = replace(blueprint, lasting=ensemble.model.lasting)
            assumed = self.confounding == "lasting"
            run = replace(run, chance=None if assumed else chance, separable=separable)
        if blueprint.lasting is not None and self.RETRAINS and stopped != "interrupted":
            run = replace(run, stopped=_retrain(new_trainer, trainer, progress))
        roots = fit_last_layer(ensemble.to(place), records, ranks).cpu()
        with seeded(seed):
            blueprint = replace(blueprint, parts=self._finish(ensemble.cpu(), records))
        guide, ends = ensemble.view(slice(1)).guide, panel.columns.ends is not None
        transition = learn_transition(records, guide if blueprint.lasting or ends else None)
        ensemble.model.transition = with_ending(transition, records, guide) if ends else transition
        blueprint = replace(blueprint, transition=ensemble.model.transition)
        support = CommonSupport.learn(records, ensemble.model.propensity)
        roots = agree(Posterior(blueprint, ensemble, roots, support, None), records, self.LEASH)
        fit = Fit(self, blueprint, ensemble, roots, support, trainer.history(), run)
        found = diagnose(fit.posterior, records, CHUNK_ROWS, seed, fit.history, run)
        return replace(fit, run=replace(run, serious=found.serious))

    def prior_predictive(self, panel: Panel, draws: int = 200, seed: int = 0) -> Draws:
        """Each row's outcome, one step ahead of its observed history, under the prior.

        The panel sets the scales, so nothing is fitted but the outcome's typical level, persistence
        and step. Rows are all marked supported, since support is learned in a fit.
        """
        check_draws(draws, seed)
        self, records = self._settled(panel)
        blueprint = self._blueprint(records.encoding)
        chunks = partial(prior_chunks, blueprint, records, draws, seed)
        name, every = f"{panel.columns.outcome} under the prior", np.ones(len(panel), bool)
        source = partial(by_row, records, chunks, Drawn.replicates, draws, every)
        return Draws(name, row_labels(panel), every, draws, source, records.encoding.outcome.units)

    def __repr__(self) -> str:
        changed = [f.name for f in fields(self) if getattr(self, f.name) != f.default]
        shown = dict.fromkeys(["likelihood", *changed])
        return f"{type(self).__name__}({', '.join(f'{n}={getattr(self, n)!r}' for n in shown)})"

    def _settled(self, panel: Panel) -> tuple[Self, Records]:
        """These settings with their choices made, and the panel as they read it."""
        if not isinstance(panel, Panel):
            raise PanelError(
                f"Expected a Panel, not {type(panel).__name__}. Name the columns first: "
                "Panel(table, unit=..., time=..., treatment=..., outcome=..., covariates=[...])."
            )
        check_varies(panel)
        if panel.columns.probability is not None:
            check_complete(panel.columns, panel.covariates, panel.arms)
            if self.confounding == "lasting":
                raise SettingError(
                    'Known probabilities leave no room for confounding="lasting". Drop one of them.'
                )
            self = replace(self, confounding="none")
        if self.likelihood == "auto":
            self = replace(self, likelihood=suited_family(panel))
        if panel.columns.event:
            _check_event(panel, self)
        if self.family().refuses_spikes:
            refuse_spikes(panel)
        return self, Records.learn(panel, self.family().link, self.lags())

    def _finish(self, ensemble: Ensemble, records: Records) -> Parts:
        """Make any corrections that held-out units call for, and say which parts that leaves."""
        return self.parts()

    def _blueprint(self, encoding: Encoding) -> Blueprint:
        every = tuple(range(len(encoding.inputs)))
        hidden = Hidden(every, INPUT_BOUND, widths=(PROPENSITY_WIDTH,), recurrent=False)
        # Its curves are finer than the outcome's: an average needs only one of the two to be right.
        propensity = Logistic(
            hidden, bumps(encoding, knots=9, last=2.2), *PROPENSITY_GAINS, NOISE_RANGE
        )
        reads = latest_inputs(encoding)
        architecture = Architecture(self.decoder(encoding), propensity, reads, INPUT_BOUND, True)
        return Blueprint(encoding, architecture, Transition.still(encoding), self.parts())


def _retrain(new_trainer: Callable[[], Trainer], first: Trainer, progress: bool | None) -> Stop:
    """Train on from where the ensemble stands, but keep the propensity that the news is from."""
    before = copy.deepcopy(ensemble := first.ensemble.train())
    with torch.enable_grad():
        (trainer := new_trainer()).follow(first)
        stopped = trainer.run(progress, None)
    ensemble.eval().take(trainer.best, propensity=False)
    ensemble.take(before, propensity=True)
    return stopped


def _check_event(panel: Panel, settings: Estimator) -> None:
    event = f"The outcome {panel.columns.outcome!r} is an event that ends its record"
    if settings.family().link is not LINKS["binary"]:
        raise SettingError(
            f'{event}, which needs likelihood="bernoulli". If it is not, pass Panel event=False.'
        )
    if settings.confounding == "lasting":
        raise SettingError(f'{event}, so no later row can show confounding="lasting".')


def _check_folds(panel: Panel, ensemble: Ensemble) -> None:
    usable = np.unique(panel.unit_of_row[panel.complete])
    folds = set(ensemble.folds(panel)[usable].tolist())
    if len(folds) < 2 or not folds & set(range(ensemble.model.members)):
        raise PanelError(
            f"Column {panel.columns.cluster or panel.columns.unit!r} has too few "
            f"{'clusters' if panel.columns.cluster else 'units'} with a treatment and an outcome "
            f"({len(set(panel.clusters[usable]))}): each member must train on some and be checked "
            "on others."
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
