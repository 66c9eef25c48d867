"""Other packages' models with unit effects: statsmodels, GPBoost and stochtree."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr

from benchmarks.task import Answers, Task, summarise
from benchmarks.unit_effects import MixedPredictor
from cdvae_pyro.simulate.families import Bernoulli, Family, Normal, Poisson

#: From history and treatment to a design matrix.
Design = Callable[[pd.DataFrame, np.ndarray], np.ndarray]


def history(frame: pd.DataFrame) -> pd.DataFrame:
    """What the forest sees too: the covariates, and two lags of outcome and treatment."""
    lags = {
        f"{column}_lag{lag}": frame.groupby("unit")[column].shift(lag, fill_value=0)
        for column in ("outcome", "treatment")
        for lag in (1, 2)
    }
    return frame.filter(regex=r"^x\d").assign(**lags).astype(float)


def _intercept_and_slope(past: pd.DataFrame, w: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(past)), w])


def _under_both_arms(design: Design, frame: pd.DataFrame) -> np.ndarray:
    past = history(frame)
    return np.stack([design(past, np.full(len(frame), arm)) for arm in (0, 1)])


def _mixedlm(task: Task, fixed: Design, random: Design) -> Answers:
    from statsmodels.regression.mixed_linear_model import MixedLM

    frame = task.train.frame
    past, w = history(frame), frame.treatment.to_numpy()
    with task.timing("fit"):
        fit = MixedLM(frame.outcome.to_numpy(), fixed(past, w), frame.unit, random(past, w)).fit()
    task.measured["converged"] = bool(fit.converged)
    return MixedPredictor(
        _under_both_arms(fixed, task.test.frame) @ fit.fe_params,
        _under_both_arms(random, task.test.frame),
        np.asarray(fit.cov_re),
        Normal(np.sqrt(fit.scale)),
    ).answer(task)


def mixedlm(task: Task) -> Answers:
    """Every term interacts with treatment; the random intercept and slope are correlated."""

    def fixed(past: pd.DataFrame, w: np.ndarray) -> np.ndarray:
        terms = np.column_stack([np.ones(len(past)), past])
        return np.hstack([terms, w[:, None] * terms])

    return _mixedlm(task, fixed, _intercept_and_slope)


def mixedlm_correct(task: Task) -> Answers:
    """Exactly the terms that generate ``mixed_linear``."""

    def fixed(past: pd.DataFrame, w: np.ndarray) -> np.ndarray:
        y1, y2, x = past.outcome_lag1, past.outcome_lag2, past.x1
        return np.column_stack([y1, y2, x, w * y1, w * x])

    return _mixedlm(task, fixed, lambda past, w: np.column_stack([w * past.x1, w]))


def gpboost(task: Task) -> Answers:
    """Boosted trees with a random intercept and treatment slope, in the scenario's family.

    A fifth of the rows choose the learning rate and the trees' size and number.
    """
    import gpboost as gpb

    frame, family = task.train.frame, task.train.likelihood
    likelihood = {"normal": "gaussian", "poisson": "poisson", "bernoulli": "bernoulli_logit"}

    def features(past: pd.DataFrame, w: np.ndarray) -> np.ndarray:
        return np.column_stack([past, w])

    def boost(rate: float, leaves: int, rounds: int, validate: bool = False) -> Any:
        rows = ~held_out if validate else slice(None)
        model = gpb.GPModel(
            likelihood=likelihood[family],
            group_data=unit[rows],
            group_rand_coef_data=w[rows],
            ind_effect_group_rand_coef=[1],
            matrix_inversion_method="cholesky",
            num_parallel_threads=1,
        )
        data, stopping = gpb.Dataset(x[rows], y[rows]), {}
        if validate:
            model.set_prediction_data(
                group_data_pred=unit[held_out], group_rand_coef_data_pred=w[held_out]
            )
            valid = gpb.Dataset(x[held_out], y[held_out], reference=data)
            stopping = {"valid_sets": valid, "early_stopping_rounds": 30}
        settings = {"learning_rate": rate, "num_leaves": leaves, "num_threads": 1, "verbose": -1}
        return gpb.train(settings, data, rounds, model, verbose_eval=False, **stopping)

    unit, w, y = (frame[name].to_numpy(float) for name in ("unit", "treatment", "outcome"))
    x = features(history(frame), w)
    held_out = np.random.default_rng(task.seed).random(len(frame)) < 0.2
    chosen = task.chosen_before()
    if chosen is None:
        tried = []
        for rate, leaves in itertools.product((0.3, 0.1, 0.01), (8, 31)):
            # On counts the larger rates diverge, which rules them out.
            with task.timing("search"), contextlib.suppress(gpb.basic.GPBoostError):
                booster = boost(rate, leaves, 2000, validate=True)
                (loss,) = booster.best_score["valid_0"].values()
                tried.append((loss, rate, leaves, booster.best_iteration))
        chosen = dict(zip(("rate", "leaves", "rounds"), min(tried)[1:], strict=True))
    task.measured["chosen"] = chosen
    with task.timing("fit"):
        booster = boost(**chosen)

    variances = np.ravel(booster.gp_model.get_cov_pars())
    families: dict[str, Family] = {
        "normal": Normal(np.sqrt(variances[0])),
        "poisson": Poisson(),
        "bernoulli": Bernoulli(),
    }
    fixed = [
        booster.predict(arm, pred_latent=True, ignore_gp_model=True)
        for arm in _under_both_arms(features, task.test.frame)
    ]
    design = _under_both_arms(_intercept_and_slope, task.test.frame)
    covariance = np.diag(variances[-2:])
    return MixedPredictor(np.stack(fixed), design, covariance, families[family]).answer(task)


def bcf(task: Task) -> Answers:
    """A Bayesian causal forest with a random intercept and treatment slope.

    It refuses units that it has not seen, so the scored units replace as many training units.
    """
    from stochtree import BCFModel, OutcomeModel

    scored = len(task.test.frame)
    frame = pd.concat([task.test.frame, task.train.frame[scored:]], ignore_index=True)
    x, w = history(frame).to_numpy(), frame.treatment.to_numpy(float)
    unit = frame.unit.to_numpy(np.int32)
    binary = task.train.likelihood == "bernoulli"
    outcome_model = OutcomeModel("binary", "probit") if binary else OutcomeModel("continuous")
    model = BCFModel()
    with task.timing("fit"):
        model.sample(
            x,
            w,
            frame.outcome.to_numpy(),
            rfx_group_ids_train=unit,
            general_params={"random_seed": task.seed, "outcome_model": outcome_model},
            random_effects_params={"model_spec": "intercept_plus_treatment"},
        )
    untreated, treated = (
        model.predict(x[:scored], np.full(scored, arm), rfx_group_ids=unit[:scored], terms="y_hat")
        for arm in (0.0, 1.0)
    )
    effect = ndtr(treated) - ndtr(untreated) if binary else treated - untreated
    return Answers({"all": summarise(effect)})
