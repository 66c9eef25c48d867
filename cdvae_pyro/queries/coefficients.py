"""The mixed model's coefficients in the data's own units."""

import itertools
import math

import numpy as np
import pandas as pd
import torch
from scipy.linalg import block_diag
from scipy.special import ndtri, stdtrit

from cdvae_pyro.errors import SettingError
from cdvae_pyro.models.cdvae import Model
from cdvae_pyro.models.mixed import MixedDecoder
from cdvae_pyro.terms import Covariates, Encoding, Intercept, OutcomeLags
from cdvae_pyro.terms.terms import TreatmentLags, Zeros


@torch.no_grad()
def coefficient_table(model: Model, roots: torch.Tensor | None, prob: float) -> pd.DataFrame:
    """Summarise the members, which are posterior draws if there are no ``roots``, or else folds."""
    members, linear = fixed_effects(model)
    spread, ranges = variance_components(model)
    values = pd.concat([members, spread], axis=1)

    mean, count = values.mean(), len(values)
    if roots is None:
        sd = values.std()
        lower, upper = (values.quantile((1 + side * prob) / 2) for side in (-1, 1))
    else:
        # A member sees all but one fold, so the whole panel's variance is that much smaller.
        seen = 1 - 1 / count if count > 1 else 1.0
        laplace = np.sqrt(seen * ((linear @ roots.double().numpy()) ** 2).sum(-1).mean(0))
        jackknife = (spread.std() * (count - 1) / math.sqrt(count)).to_numpy()
        sd = np.concatenate([laplace, jackknife])
        level = (1 + prob) / 2
        half = np.concatenate([ndtri(level) * laplace, stdtrit(count - 1, level) * jackknife])
        least, most = np.array([(-np.inf, np.inf)] * len(laplace) + ranges).T
        lower, upper = np.maximum(mean - half, least), np.minimum(mean + half, most)
    table = pd.DataFrame({"mean": mean, "sd": sd, "lower": lower, "upper": upper})
    return table.rename_axis("term")


@torch.no_grad()
def fixed_effects(model: Model) -> tuple[pd.DataFrame, np.ndarray]:
    """Each member's fixed effects, and how its last layer moves them, ``(term, weight)``."""
    (terms, to_terms), outcome = _terms(model.encoding), model.encoding.outcome
    lag_shift, lag_scale = outcome.link.lag_units(outcome.shift, outcome.scale)
    kind, per_unit, tables, maps = model.encoding.treatment, _units(model.encoding), [], []
    units = per_unit[: len(kind.mains)]
    for prefix, decoder in _decoders(model):
        own, reads = decoder.outcome, (decoder.plan.baseline, decoder.plan.effect)
        shift, scale = own.eta_units
        blocks = [to_terms[:, [*reads[0]]], *(to_terms[:, [*reads[1]]] * unit for unit in units)]
        further = [kind.name(*term) for term in kind.terms[len(units) :]]
        linear = scale * decoder.spread * block_diag(*blocks, np.diag(per_unit[len(units) :]))
        weights = torch.cat([x.weight[..., i] for part in decoder.last_layer() for x, i in part], 1)
        fixed = weights.double().numpy() @ linear.T
        # The weights are corrections to the pooled autoregression.
        fixed[:, 0] += shift + scale * (own.level - own.persistence * lag_shift / lag_scale)
        fixed[:, 1] += scale * own.persistence / lag_scale
        used, names = linear.any(1), np.array(terms + _treated(model.encoding, terms) + further)
        tables.append(pd.DataFrame(fixed[:, used], columns=names[used]).add_prefix(prefix))
        maps.append(linear[used])
    return pd.concat(tables, axis=1), block_diag(*maps)


@torch.no_grad()
def random_effects(model: Model, traits: bool = False) -> tuple[list[str], np.ndarray]:
    """The random effects' names, and what turns u into them, ``(member, term, latent)``.

    With ``traits``, further columns do that for a shift of each side's baseline and main effects.
    """
    (terms, to_terms), names, factors = _terms(model.encoding), [], []
    for side, (prefix, decoder) in enumerate(decoders := _decoders(model)):
        slopes = np.kron(
            np.diag(_units(model.encoding)[: decoder.effects]),
            to_terms[:, list(decoder.plan.random)],
        )
        used, scale = slopes.any(1), decoder.outcome.eta_units[1]
        treated = np.array(_treated(model.encoding, terms))[used].tolist()
        names += [prefix + name for name in ("intercept", *treated)]
        factor = decoder.cholesky(decoder.scale, decoder.correlation)
        if traits:
            intercepts = [0, *range(1, factor.shape[1], len(decoder.plan.random))]
            own = torch.eye(len(decoders))[side, None].kron(
                torch.eye(factor.shape[1])[:, intercepts]
            )
            factor = torch.cat([factor, own.expand(len(factor), -1, -1)], -1)
        factor = scale * factor.double().numpy()
        factors += [factor[:, :1], slopes[used] @ factor[:, 1:]]
    return names, np.concatenate(factors, 1)


def _treated(encoding: Encoding, terms: list[str]) -> list[str]:
    names = map(encoding.treatment.name, encoding.treatment.mains)
    return [name + suffix for name in names for suffix in ("", *(f":{t}" for t in terms[1:]))]


def _units(encoding: Encoding) -> list[float]:
    """How much each term of the basis changes with an arm, or with one unit of a dose."""
    kind = encoding.treatment
    return [math.prod(0.5 / kind.doses[i].scale for i, k in term if k == -1) for term in kind.terms]


def _decoders(model: Model) -> list[tuple[str, MixedDecoder]]:
    """Each side's decoder, after what its terms' names begin with."""
    sides = [side for side in model.decoder.sides if isinstance(side, MixedDecoder)]
    if not sides:
        raise SettingError("Only a MixedEffects fit has coefficients; use ite or average_effect.")
    return list(zip(("", "hurdle "), sides, strict=False))


def _terms(encoding: Encoding) -> tuple[list[str], np.ndarray]:
    """The data's own terms, and each input as a combination of them, ``(term, input)``."""
    inputs, outcome = encoding.inputs, encoding.outcome
    lags = [f"{encoding.columns.outcome} lag {j + 1}" for j in range(inputs.memory.outcomes)]
    terms = ["intercept", *lags, *encoding.labels, *(f"{lag} is 0" for lag in lags)]
    kind, first = encoding.treatment, len(terms)
    terms += [f"{kind.name(factor)} lag 1" for factor in kind.coded]
    units = [pair for c in encoding.covariates for pair in zip(c.centre, c.scale, strict=True)]
    shift, scale = outcome.link.lag_units(outcome.shift, outcome.scale)

    to_terms = np.zeros((len(terms), len(inputs)))
    for column, (term, j) in zip(to_terms.T, inputs.sources, strict=True):
        if isinstance(term, Intercept):
            column[0] = 1
        elif isinstance(term, Covariates):
            column[[0, 1 + len(lags) + j]] = -units[j][0] / units[j][1], 1 / units[j][1]
        elif isinstance(term, OutcomeLags):
            column[[j, j + 1]] = (1 / scale, -1 / scale) if j else (-shift / scale, 1 / scale)
        elif isinstance(term, Zeros):
            column[[0, j - len(lags)]] = -1, 2
        elif isinstance(term, TreatmentLags) and j < len(kind.coded):
            i, arm = kind.coded[j]
            if arm < 0:  # Taken about its mean, as the dose itself is.
                column[first + j] = 1 / kind.doses[i].scale
            else:
                column[[0, first + j]] = -1, 2
    to_terms[0] -= inputs.centre.numpy()
    return terms, to_terms / inputs.scale.numpy()


@torch.no_grad()
def variance_components(model: Model) -> tuple[pd.DataFrame, list[tuple[float, float]]]:
    """Each member's spreads, correlations and likelihood's parameters, and the range of each."""
    (names, factor), decoder = random_effects(model), _decoders(model)[0][1]
    covariance, free, positive = factor @ factor.swapaxes(1, 2), (-np.inf, np.inf), (0.0, np.inf)
    sd, size = np.sqrt(np.einsum("mii->mi", covariance)), model.encoding.outcome.eta_units[1]

    found = [(f"sd({name})", sd[:, i], positive) for i, name in enumerate(names)]
    for i, j in itertools.combinations(range(len(names)), 2):
        correlation = covariance[:, i, j] / (sd[:, i] * sd[:, j])
        found.append((f"corr({names[i]}, {names[j]})", correlation, (-1.0, 1.0)))
    for name, values in zip(decoder.predictors, decoder.dispersion.double().numpy().T, strict=True):
        noise = "sd(residual)", size * decoder.spread * np.exp(values), positive
        found.append(noise if name == "log_scale" else (name, values, free))
    for name, parameter in model.likelihood.named_parameters():
        if parameter[0].numel() == 1:
            found.append((name, parameter.double().flatten().numpy(), free))
    labels, columns, ranges = zip(*found, strict=True)
    return pd.DataFrame(np.column_stack(columns), columns=labels), list(ranges)
