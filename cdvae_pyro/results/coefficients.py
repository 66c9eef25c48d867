"""The mixed model's coefficients in the data's own units."""

from __future__ import annotations

import itertools
import math

import numpy as np
import pandas as pd
import torch
from scipy.special import ndtri, stdtrit

from cdvae_pyro.data.tensors.encoding import Encoding
from cdvae_pyro.models.mixed import MixedModel


@torch.no_grad()
def coefficient_table(
    model: MixedModel, roots: torch.Tensor | None, encoding: Encoding, prob: float
) -> pd.DataFrame:
    """Summarise the members, which are posterior draws if there are no ``roots``, or else folds."""
    members, linear = fixed_effects(model, encoding)
    spread = variance_components(model, encoding)
    values = pd.concat([members, spread], axis=1)

    mean, count = values.mean(), len(values)
    if roots is None:
        sd, lower, upper = (
            values.std(),
            values.quantile((1 - prob) / 2),
            values.quantile((1 + prob) / 2),
        )
    else:
        # A member sees all but one fold, so the whole panel's variance is that much smaller.
        seen = 1 - 1 / count if count > 1 else 1.0
        laplace = np.sqrt(seen * ((linear @ roots.double().numpy()) ** 2).sum(-1).mean(0))
        jackknife = (spread.std() * (count - 1) / math.sqrt(count)).to_numpy()
        sd = np.concatenate([laplace, jackknife])
        level = (1 + prob) / 2
        half = np.concatenate([ndtri(level) * laplace, stdtrit(count - 1, level) * jackknife])
        least = [
            0 if n.startswith("sd(") else -1 if n.startswith("corr(") else -np.inf for n in spread
        ]
        most = [1 if name.startswith("corr(") else np.inf for name in spread]
        lower = np.maximum(mean - half, [-np.inf] * len(laplace) + least)
        upper = np.minimum(mean + half, [np.inf] * len(laplace) + most)
    table = pd.DataFrame({"mean": mean, "sd": sd, "lower": lower, "upper": upper})
    return table.rename_axis("term")


@torch.no_grad()
def fixed_effects(model: MixedModel, encoding: Encoding) -> tuple[pd.DataFrame, np.ndarray]:
    """Each member's fixed effects, and how its last layer moves them, ``(term, weight)``."""
    terms, to_terms = _terms(encoding)
    shift, scale = _outcome_units(encoding)
    blocks = [
        scale * model.spread * to_terms[:, inputs]
        for inputs in (model.baseline_terms, model.effect_terms)
    ]
    linear = torch.block_diag(*map(torch.from_numpy, blocks)).numpy()
    weights = torch.cat([model.baseline.weight, model.effect.weight], 1)[..., 0].double().numpy()
    fixed = weights @ linear.T
    fixed[:, : len(terms)] += _anchor(encoding, terms) * scale
    fixed[:, 0] += shift
    used, names = linear.any(1), np.array(terms + _treated(encoding, terms))
    return pd.DataFrame(fixed[:, used], columns=names[used]), linear[used]


@torch.no_grad()
def random_effects(model: MixedModel, encoding: Encoding) -> tuple[list[str], np.ndarray]:
    """The random effects' names, and what turns u into them, ``(member, term, latent)``."""
    (terms, to_terms), (_, scale) = _terms(encoding), _outcome_units(encoding)
    slopes = to_terms[:, model.random_terms]
    used = slopes.any(1)
    names = ["intercept", *np.array(_treated(encoding, terms))[used].tolist()]
    factor = scale * model.cholesky(model.scale, model.correlation).double().numpy()
    return names, np.concatenate([factor[:, :1], slopes[used] @ factor[:, 1:]], 1)


def _treated(encoding: Encoding, terms: list[str]) -> list[str]:
    treatment = encoding.columns.treatment
    return [treatment, *(f"{treatment}:{name}" for name in terms[1:])]


def _outcome_units(encoding: Encoding) -> tuple[float, float]:
    """The shift and scale from the model's η to the data's."""
    outcome = encoding.outcome
    if outcome.support == "positive":
        return math.log(outcome.scale), 1.0
    return outcome.shift, outcome.scale


def _lag_units(encoding: Encoding) -> tuple[float, float]:
    """The shift and scale from a linked outcome in the model to one in the data."""
    return (0.5, 0.5) if encoding.outcome.support == "binary" else _outcome_units(encoding)


def _terms(encoding: Encoding) -> tuple[list[str], np.ndarray]:
    """The data's own terms, and each input as a combination of them, ``(term, input)``."""
    features, outcome = encoding.features, encoding.columns.outcome
    lags = [f"{outcome} lag {j + 1}" for j in range(features.outcome_lags)]
    terms = ["intercept", *lags, *features.labels]
    centres = [centre for covariate in encoding.covariates for centre in covariate.centre]
    scales = [scale for covariate in encoding.covariates for scale in covariate.scale]
    shift, scale = _lag_units(encoding)

    to_terms = np.zeros((len(terms), len(features.names)))
    for i, (name, family) in enumerate(zip(features.names, features.families, strict=True)):
        column = to_terms[:, i]
        if family == "constant":
            column[0] = 1
        elif family == "covariates":
            j = features.labels.index(name)
            column[[0, 1 + len(lags) + j]] = -centres[j] / scales[j], 1 / scales[j]
        elif name == "outcome lag 1":
            column[:2] = -shift / scale, 1 / scale
        elif family == "outcomes":
            j = int(name.split()[-1])
            column[[j, j + 1]] = 1 / scale, -1 / scale
        column[0] -= float(features.centre[i])
        column /= float(features.scale[i])
    return terms, to_terms


def _anchor(encoding: Encoding, terms: list[str]) -> np.ndarray:
    """The pooled autoregression, to which the fitted weights are corrections."""
    outcome, (shift, scale) = encoding.outcome, _lag_units(encoding)
    anchor = np.zeros(len(terms))
    anchor[:2] = outcome.level - outcome.persistence * shift / scale, outcome.persistence / scale
    return anchor


@torch.no_grad()
def variance_components(model: MixedModel, encoding: Encoding) -> pd.DataFrame:
    """Each member's random-effect spreads and correlations, and the likelihood's parameters."""
    (names, factor), (_, scale) = random_effects(model, encoding), _outcome_units(encoding)
    covariance = factor @ factor.swapaxes(1, 2)
    sd = np.sqrt(np.einsum("mii->mi", covariance))

    columns = {f"sd({name})": sd[:, i] for i, name in enumerate(names)}
    for i, j in itertools.combinations(range(len(names)), 2):
        columns[f"corr({names[i]}, {names[j]})"] = covariance[:, i, j] / (sd[:, i] * sd[:, j])
    for name, values in zip(
        model.likelihood.predictors, model.dispersion.double().numpy().T, strict=True
    ):
        if name == "log_scale":
            columns["sd(residual)"] = scale * model.spread * np.exp(values)
        else:
            columns[name] = values
    for name, parameter in model.likelihood.named_parameters():
        if parameter[0].numel() == 1:
            columns[name] = parameter.double().flatten().numpy()
    return pd.DataFrame(columns)
