"""The Bayes rule: posterior means under the true generator, which no method beats on average."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from cdvae_pyro.errors import SettingError
from cdvae_pyro.simulate.families import Bernoulli
from cdvae_pyro.simulate.linear import Confounded, MixedLinear
from cdvae_pyro.simulate.world import Past, World

PARTICLES = 20_000
LATENT_DRAWS = 2_000


@dataclass(frozen=True)
class Posterior:
    """Posterior means as ``[period, unit]``, and draws of the last u as ``[draw, unit, dim]``."""

    effect_given_all: np.ndarray
    effect_given_past: np.ndarray
    outcome_given_past: np.ndarray
    last_latents: np.ndarray


def posterior(world: World, record: Past, rng: Generator) -> Posterior:
    """Infer every unit's u from its record: exactly where that is conjugate."""
    if world.hidden_periods:
        raise SettingError(
            "This scenario has no computable Bayes rule: its first rows depend on hidden periods."
        )
    if isinstance(world, MixedLinear) and not isinstance(world, Confounded):
        return kalman(world, record, rng)
    return importance_sampling(world, record, rng)


def kalman(world: MixedLinear, record: Past, rng: Generator) -> Posterior:
    """A Kalman filter and Rauch–Tung–Striebel smoother, for τ_t = offset_t + loading_t · u_t."""
    units, dim, rho = len(record.y[0]), len(world.latent_sd), world.persistence
    prior = np.diag(np.square(world.latent_sd))
    mean, cov = np.zeros((units, dim)), np.broadcast_to(prior, (units, dim, dim))
    # τ is affine in u, so its values at the origin and the unit vectors give its coefficients.
    probes = np.vstack([np.zeros(dim), np.eye(dim)])[:, None]

    def advance(cov: np.ndarray) -> np.ndarray:
        return rho**2 * cov + (1 - rho**2) * prior

    filtered, given_past, outcomes = [], [], []
    for period, (x, w, y) in enumerate(zip(record.x, record.w, record.y, strict=True)):
        base, lift = world.predictor(record.before(period), x, probes)
        offset, loading = lift[0], (lift[1:] - lift[0]).T
        mean, cov = rho * mean, advance(cov)
        given_past.append(offset + np.vecdot(loading, mean))
        outcomes.append(base + w * given_past[-1])
        cross = w[:, None] * np.vecdot(cov, loading[:, None])
        gain = cross / (np.vecdot(cross, loading) + world.family.sd**2)[:, None]
        mean = mean + gain * (y - outcomes[-1])[:, None]
        cov = cov - gain[:, :, None] * cross[:, None]
        filtered.append((offset, loading, mean, cov))

    variances, axes = np.linalg.eigh(cov)
    noise = rng.normal(0, np.sqrt(variances.clip(0)), (LATENT_DRAWS, units, dim))
    last_latents = mean + np.vecdot(axes, noise[:, :, None])

    given_all, smoothed = [], rho * mean
    for offset, loading, mean, cov in reversed(filtered):
        gain = rho * cov @ np.linalg.pinv(advance(cov))
        smoothed = mean + np.vecdot(gain, (smoothed - rho * mean)[:, None])
        given_all.append(offset + np.vecdot(loading, smoothed))
    return Posterior(
        np.array(given_all[::-1]), np.array(given_past), np.array(outcomes), last_latents
    )


def importance_sampling(world: World, record: Past, rng: Generator) -> Posterior:
    """Weigh draws of a static u from its prior by the likelihood of each unit's record."""
    particles = world.latents(PARTICLES, rng)
    # Stored by dimension, so that the worlds' means over dimensions read contiguous memory.
    particles = np.asfortranarray(particles)
    groups = [slice(first, first + 8) for first in range(0, len(record.y[0]), 8)]
    parts = [_weigh(world, record.of(units), particles, rng) for units in groups]
    return Posterior(*(np.concatenate(part, axis=1) for part in zip(*parts, strict=True)))


def _weigh(
    world: World, record: Past, particles: np.ndarray, rng: Generator
) -> tuple[np.ndarray, ...]:
    """The fields of `Posterior` for a few units. Work is laid out as ``[unit, particle]``."""
    record = Past(*(tuple(row[:, None] for row in rows) for rows in (record.x, record.w, record.y)))
    log_weights = np.zeros((len(record.y[0]), len(particles)))
    effects, given_past, outcomes = [], [], []
    weights = _normalise(log_weights)
    for period, (x, w, y) in enumerate(zip(record.x, record.w, record.y, strict=True)):
        past = record.before(period)
        base, lift = world.predictor(past, x, particles)
        effects.append(world.family.contrast(base, lift))
        given_past.append(np.vecdot(weights, effects[-1]))
        if isinstance(world, Confounded):  # Elsewhere the treatment says nothing about u.
            log_weights += Bernoulli().log_likelihood(world.log_odds(past, x, particles), w)
            weights = _normalise(log_weights)
        eta = base + w * lift
        outcomes.append(np.vecdot(weights, world.family.mean(eta)))
        log_weights += world.family.log_likelihood(eta, y)
        weights = _normalise(log_weights)
    given_all = [np.vecdot(weights, effect) for effect in effects]
    draws = [rng.choice(particles, LATENT_DRAWS, p=unit_weights) for unit_weights in weights]
    return np.array(given_all), np.array(given_past), np.array(outcomes), np.stack(draws, axis=1)


def _normalise(log_weights: np.ndarray) -> np.ndarray:
    # The floor keeps negligible weights from becoming denormal numbers, which are slow.
    weights = np.exp((log_weights - log_weights.max(-1, keepdims=True)).clip(-60))
    return weights / weights.sum(-1, keepdims=True)
