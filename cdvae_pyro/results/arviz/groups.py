"""Draws labelled and grouped for whichever ArviZ is installed."""

from __future__ import annotations

from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from cdvae_pyro import __version__
from cdvae_pyro.errors import PanelError
from cdvae_pyro.models.mixed import MixedModel
from cdvae_pyro.results.arguments import check_choice, check_size
from cdvae_pyro.results.arviz.sampling import Layout, PosteriorDraws, prior_draws
from cdvae_pyro.results.coefficients import fixed_effects, random_effects, variance_components
from cdvae_pyro.results.draws import row_labels

if TYPE_CHECKING:
    from cdvae_pyro.data.panel import Panel
    from cdvae_pyro.results.fit import Fit

#: Each draw from the prior is a network of its own, so there are fewer of them.
MOST_PRIOR_DRAWS = 100
#: The arrays of one value per row and draw, with one more for the prior's.
ARRAYS = 5


def to_arviz(fit: Fit, panel: Panel, draws: int, seed: int, log_likelihood: str = "row") -> Any:
    """An ``InferenceData`` for ArviZ 0.x or a ``DataTree`` for 1.x; see :meth:`Fit.to_arviz`."""
    check_choice("log_likelihood", log_likelihood, ("row", "unit"))
    layout = Layout.of(panel)
    if not len(layout.rows):
        raise PanelError("No row has both a treatment and an outcome, so ArviZ has nothing to use.")
    check_size(
        ARRAYS * len(layout.rows) + PosteriorDraws.latent_size(fit, layout),
        draws,
        f"The export holds {ARRAYS} values per row and draw: ask for fewer draws, or take some "
        "units with panel.select().",
    )
    records = fit.records(panel)
    found = PosteriorDraws.take(fit, records, layout, draws, seed, log_likelihood == "unit")
    prior = prior_draws(fit, records, layout, min(draws, MOST_PRIOR_DRAWS), seed)
    supported = fit.support.by_row(records, fit.ensemble.propensity)[layout.rows].all(1)
    legacy = version("arviz").startswith("0.")
    # ArviZ 1 tells counts by their type. Given integers, 0.23's loo_pit runs a spline across rows.
    discrete = fit.encoding.outcome.support in ("count", "binary")
    kind = np.int64 if discrete and not legacy else np.float64

    def quantities(values: dict[str, np.ndarray]) -> dict[str, xr.DataArray]:
        named = {name: _draws(values[name], "obs") for name in ("effect", "expected_outcome")}
        if supported.any():
            named["mean_effect"] = _draws(values["effect"].mean(1, where=supported))
        return named

    def observed(values: np.ndarray) -> xr.DataArray:
        return xr.DataArray(values, dims="obs")

    known = {
        "treatment": observed(panel.treatment[layout.rows].astype(np.int64)),
        "supported": observed(supported),
    }
    along = "obs" if log_likelihood == "row" else "unit_id"
    groups = {
        "posterior": quantities(found.by_row) | _parameters(fit, found),
        "posterior_predictive": {"y": _draws(found.by_row["y"].astype(kind, copy=False), "obs")},
        "log_likelihood": {"y": _draws(found.log_likelihood, along)},
        "prior": quantities(prior),
        "prior_predictive": {"y": _draws(prior["y"].astype(kind, copy=False), "obs")},
        "observed_data": {"y": observed(panel.outcome[layout.rows].astype(kind))},
        "constant_data": known,
    }
    coords, attrs = _coordinates(panel, layout), _attributes(fit)
    datasets = {name: _dataset(group, coords, attrs) for name, group in groups.items()}
    return _inference_data(datasets) if legacy else _data_tree(datasets)


def _draws(values: np.ndarray, *dims: str, **coords: Any) -> xr.DataArray:
    """One chain, since members are not chains and an R̂ across them would mean nothing."""
    steps = {"chain": [0], "draw": np.arange(len(values))}
    return xr.DataArray(values[None], {**steps, **coords}, ("chain", "draw", *dims))


def _parameters(fit: Fit, found: PosteriorDraws) -> dict[str, xr.DataArray]:
    """The unknowns that mean the same in every draw."""
    model, latent = (fit.samples or fit.ensemble).model, found.latent
    if latent is None:
        return {}
    if not isinstance(model, MixedModel):
        along = "obs" if model.latent.drifts else "unit_id"
        return {"u": _draws(latent, along, "latent", latent=np.arange(model.latent_dim))}

    member = np.arange(len(latent)) % model.members
    fixed, linear = fixed_effects(model, fit.encoding)
    coefficients = pd.DataFrame(
        fixed.to_numpy()[member] + found.layer @ linear.T, None, fixed.columns
    )
    if fit.samples is not None:
        # Without NUTS each member has a point estimate of these, and a few points are no posterior.
        spreads = variance_components(model, fit.encoding).iloc[member]
        coefficients = pd.concat([coefficients, spreads.reset_index(drop=True)], axis=1)
    terms, factor = random_effects(model, fit.encoding)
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


def _attributes(fit: Fit) -> dict[str, str]:
    columns = fit.encoding.columns
    method = (
        "independent draws from a variational ensemble; MCMC diagnostics do not apply"
        if fit.samples is None
        else "one NUTS chain, repeated from its start if more draws were asked for than it has"
    )
    return {
        "inference_library": "cdvae_pyro",
        "inference_library_version": __version__,
        "inference_method": method,
        **{
            f"{role}_column": getattr(columns, role)
            for role in ("unit", "time", "treatment", "outcome")
        },
    }


def _dataset(
    variables: dict[str, xr.DataArray],
    coords: dict[str, tuple[str, np.ndarray]],
    attrs: dict[str, str],
) -> xr.Dataset:
    dataset = xr.Dataset(variables, attrs=attrs)
    return dataset.assign_coords({k: v for k, v in coords.items() if v[0] in dataset.dims})


def _data_tree(groups: dict[str, xr.Dataset]) -> xr.DataTree:
    # ArviZ 1's summary stacks a group's variables, and fails on a coordinate that only some have.
    bare = {name: groups[name].reset_coords(drop=True) for name in ("posterior", "prior")}
    return xr.DataTree.from_dict(groups | bare)


def _inference_data(groups: dict[str, xr.Dataset]) -> Any:
    import arviz

    return arviz.InferenceData(**groups)  # type: ignore[arg-type]
