"""Draws labelled and grouped for ArviZ."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from cdvae_pyro.arguments import check_choice, check_size
from cdvae_pyro.errors import PanelError
from cdvae_pyro.models.mixed import MixedDecoder
from cdvae_pyro.panel.panel import Panel
from cdvae_pyro.queries.arviz.sampling import QUANTITIES, Layout, PosteriorDraws, prior_draws
from cdvae_pyro.queries.coefficients import fixed_effects, random_effects, variance_components
from cdvae_pyro.queries.draws import row_labels
from cdvae_pyro.queries.posterior import Posterior
from cdvae_pyro.terms import Records
from cdvae_pyro.terms.contrasts import Contrast
from cdvae_pyro.version import __version__

#: Each draw from the prior is a network of its own, so there are fewer of them.
MOST_PRIOR_DRAWS = 100


def to_arviz(
    posterior: Posterior,
    records: Records,
    contrasts: list[Contrast],
    draws: int,
    seed: int,
    log_likelihood: str,
) -> xr.DataTree:
    """All the groups; see :meth:`Fit.to_arviz`."""
    check_choice("log_likelihood", log_likelihood, ("row", "unit"))
    panel, layout = records.panel, Layout.of(records.panel)
    if not len(layout.rows):
        raise PanelError("No row has both a treatment and an outcome, so ArviZ has nothing to use.")
    check_size(  # The log-likelihood takes one array more, and the prior's about one.
        (arrays := len(QUANTITIES) + len(contrasts) + 1) * len(layout.rows)
        + PosteriorDraws.latent_size(posterior, layout),
        draws,
        f"The export holds {arrays} values per row and draw: ask for fewer draws, or take some "
        "units with panel.select().",
    )
    found = PosteriorDraws.take(
        posterior, records, layout, contrasts, draws, seed, log_likelihood == "unit"
    )
    prior = prior_draws(posterior, records, layout, contrasts, min(draws, MOST_PRIOR_DRAWS), seed)
    supported = np.stack([posterior.supported(records, c.sides)[layout.rows] for c in contrasts], 1)
    # With one contrast, or one treatment, there is no dimension for it.
    names = {"contrast": list(map(str, contrasts))} if len(contrasts) > 1 else {}
    each: Any = slice(None) if names else 0
    # ArviZ tells counts by their type.
    kind = np.int64 if records.encoding.outcome.link.discrete else np.float64

    def quantities(values: dict[str, np.ndarray]) -> dict[str, xr.DataArray]:
        effects = values["effect"]
        named = {"effect": _draws(effects[..., each], "obs", *names, **names)}
        if supported.any():
            totals, rows = effects.sum(1, where=supported), supported.sum(0)
            means = totals / np.where(rows, rows, np.nan)
            named["mean_effect"] = _draws(means[..., each], *names, **names)
        return named | {"expected_outcome": _draws(values["expected_outcome"], "obs")}

    kinds, treatment = records.encoding.treatment, records.treatment.numpy()[layout.rows]
    columns = {"treatment_column": kinds.names} if kinds.event_shape else {}
    treatment = treatment if kinds.doses else treatment.astype(np.int64)
    known = {
        "treatment": xr.DataArray(treatment, columns, ("obs", *columns)),
        "supported": xr.DataArray(supported[:, each], names, ("obs", *names)),
    }
    along = "obs" if log_likelihood == "row" else "unit_id"
    groups: dict[str, dict[str, Any]] = {
        "posterior": quantities(found.by_row) | _parameters(posterior, found),
        "posterior_predictive": {"y": _draws(found.by_row["y"].astype(kind, copy=False), "obs")},
        "log_likelihood": {"y": _draws(found.log_likelihood, along)},
        "prior": quantities(prior),
        "prior_predictive": {"y": _draws(prior["y"].astype(kind, copy=False), "obs")},
        "observed_data": {"y": ("obs", panel.outcome[layout.rows].astype(kind))},
        "constant_data": known,
    }
    coords, attrs = _coordinates(panel, layout), _attributes(posterior)
    datasets = {}
    for name, variables in groups.items():
        dataset = xr.Dataset(variables, attrs=attrs)
        own = {key: coord for key, coord in coords.items() if coord[0] in dataset.dims}
        datasets[name] = dataset.assign_coords(own)
    # ArviZ's summary stacks a group's variables, and fails on a coordinate that only some have.
    bare = {name: datasets[name].reset_coords(drop=True) for name in ("posterior", "prior")}
    return xr.DataTree.from_dict(datasets | bare)


def _draws(values: np.ndarray, *dims: str, **coords: Any) -> xr.DataArray:
    """One chain, since members are not chains and an R̂ across them would mean nothing."""
    steps = {"chain": [0], "draw": np.arange(len(values))}
    return xr.DataArray(values[None], {**steps, **coords}, ("chain", "draw", *dims))


def _parameters(posterior: Posterior, found: PosteriorDraws) -> dict[str, xr.DataArray]:
    """The unknowns that mean the same in every draw."""
    model, latent = (posterior.samples or posterior.ensemble).model, found.latent
    if latent is None:
        return {}
    if not isinstance(model.decoder.sides[0], MixedDecoder):
        along = "obs" if model.latent.drifts else "unit_id"
        return {"u": _draws(latent, along, "latent", latent=np.arange(model.latent_dim))}

    member = np.arange(len(latent)) % model.members
    fixed, linear = fixed_effects(model)
    coefficients = pd.DataFrame(
        fixed.to_numpy()[member] + found.layer @ linear.T, None, fixed.columns
    )
    if posterior.samples is not None:
        # Without NUTS each member has a point estimate of these, and a few points are no posterior.
        spreads = variance_components(model)[0].iloc[member]
        coefficients = pd.concat([coefficients, spreads.reset_index(drop=True)], axis=1)
    terms, factor = random_effects(model, traits=model.lasting is not None)
    return {
        "coefficient": _draws(coefficients.to_numpy(), "term", term=list(coefficients.columns)),
        "random_effect": _draws(
            latent @ factor[member].swapaxes(1, 2), "unit_id", "random_term", random_term=terms
        ),
    }


def _coordinates(panel: Panel, layout: Layout) -> dict[str, tuple[str, np.ndarray]]:
    positions = panel.order[layout.rows]
    labels = row_labels(panel).iloc[positions]
    names = labels["unit"].astype(str) + ", " + labels["time"].astype(str)
    return {
        "obs": ("obs", names.to_numpy(str)),
        "row": ("obs", positions),
        "unit": ("obs", _storable(labels["unit"])),
        "time": ("obs", _storable(labels["time"])),
        "unit_id": ("unit_id", _storable(panel.units[layout.units])),
    }


def _storable(labels: pd.Series | pd.Index) -> np.ndarray:
    """Labels in a type that netCDF holds: as they are, or else as text."""
    values = labels.to_numpy()
    return values.astype(str) if values.dtype == object else values


def _attributes(posterior: Posterior) -> dict[str, str]:
    columns, roles = posterior.blueprint.encoding.columns, ("unit", "time", "outcome")
    method = (
        "independent draws from a variational ensemble; MCMC diagnostics do not apply"
        if posterior.samples is None
        else "one NUTS chain, repeated from its start if more draws were asked for than it has"
    )
    return {
        "inference_library": "cdvae_pyro",
        "inference_library_version": __version__,
        "inference_method": method,
        **{f"{role}_column": getattr(columns, role) for role in roles},
        "treatment_column": columns.title,
    }
