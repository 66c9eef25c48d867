"""Format 1 as format 2. Each number here was a constant of release 0.1.0, and must not change."""

from typing import Any

import torch

Tree = dict[str, Any]

#: The class, and the arguments, that each name of a part stood for.
NAMED: dict[str, dict[str, tuple[str, Tree]]] = {
    "prior": {"normal": ("StandardNormal", {}), "mixture": ("GaussianMixture", {"clusters": 6})},
    "latent": {"static": ("Static", {}), "drifting": ("Drifting", {"persistence": (0.99, 0.9)})},
    "heads": {"mlp": ("MLPHeads", {"hidden": 24})},
    "guide": {"recurrent": ("RecurrentEncoder", {"width": 32})},
    "likelihood": {
        name: (name.title().replace("_", "").replace("Lognormal", "LogNormal"), {})
        for name in (
            "normal", "student_t", "lognormal", "gamma", "bernoulli", "poisson",
            "negative_binomial", "zero_inflated_poisson",
        )
    },
}  # fmt: skip


def upgraded(contents: Tree) -> Tree:
    """Fill in the constants that format 1 left to the code, and rename its tensors."""
    values, ensembles = map(_plain(contents).get, ("values", "ensembles"))
    old, estimator, support = values["encoding"], values["estimator"], values["support"]
    settings = estimator["settings"] | {k: v | {"own": True} for k, v in estimator["own"].items()}
    parts = {key: settings[key] for key in NAMED if isinstance(settings.get(key), dict)}
    for key in NAMED.keys() - parts.keys():
        if found := NAMED[key].get(settings.get(key)):
            parts[key] = {"name": found[0], "attributes": found[1], "own": False}
    features, arms = old["features"], [0, 2, 1]  # The unknown previous treatment now comes last.
    cuts = torch.tensor([-torch.inf, torch.inf])[:, None, None].repeat(3, 1, 2, 1)
    cuts[:, 0, :, 0] = support["least"][arms]
    return {
        "estimator": estimator["kind"],
        "settings": settings | {"confounding": "none"},
        "parts": parts,
        "encoding": {
            "columns": old["columns"] | {"event": False},
            "fixed": False,
            "treatment": _treatment(old),
            "covariates": old["covariates"],
            "calendar": old["calendar"] | {"tolerance": 0.11},
            "outcome": {{"support": "kind"}.get(k, k): v for k, v in old["outcome"].items()}
            | {"log_odds": 0},
            "inputs": _inputs(features),
        },
        "architecture": _architecture(old, settings),
        "transition": _transition(values["dynamics"], old),
        "lasting": None,
        "support": {key: support[key] for key in ("reach", "adjusts_first")}
        | {"occurs": support["occurs"][:, arms], "columns": (), "cuts": cuts}
        | {"surprises": (), "levels": torch.zeros(0), "dose_cuts": ()},
        **{key: values[key] for key in ("run", "history", "roots")},
        "parameters": _state(ensembles["ensemble"]["state"]),
        "samples": _state(ensembles["samples"]["state"]) if "samples" in ensembles else None,
    }


def _plain(node: Any, setting: bool = False) -> Any:
    """Strip the wrappers that named each value's type. Only a setting keeps its class."""
    match node:
        case list():
            return list(map(_plain, node))
        case {"float": text}:
            return float(text)
        case {"class": name, "arguments": items} if setting:
            return {"name": name, "attributes": _plain({"mapping": items}), "own": False}
        case {"mapping": items} | {"table": items} | {"arguments": items}:
            return {k: _plain(v, setting or k == "settings") for k, v in items.items()}
    return node


def _where(features: Tree, *families: str) -> list[int]:
    return [i for i, family in enumerate(features["families"]) if family in families]


def _treatment(old: Tree) -> Tree:
    column = {
        "name": old["columns"]["treatment"],
        "labels": old["arms"],
        "bare": True,
        "dose": None,
    }
    share = old["treated_share"]
    return {
        "columns": [column],
        "terms": [[(0, 1)]],
        "centre": [share],
        "shares": [1 - share, share],
    }


def _transition(old: Tree, encoding: Tree) -> Tree:
    """One linear regression of all covariates, on the same terms."""
    features, size = encoding["features"], len(encoding["features"]["names"])
    lines = [
        [[i]] for i in [*_where(features, *set(features["families"]) - {"position"}), size + 3]
    ]
    products = [[[size], [i]] for i in _where(features, "constant", "covariates")]
    regression = {
        "signals": [size + 6 + i for i in range(len(old["columns"]))],
        "anchored": True,
        "terms": lines + products,
        "weights": old["weights"],
        "root": old["weight_root"],
        "spread": old["weights"][:, :0],
    }
    levels = {"values": (), "whole": True, "nonnegative": False}
    motions = [
        {"link": "linear"} | (domain or levels) if covariate["varies"] else None
        for covariate, domain in zip(encoding["covariates"], old["domains"], strict=True)
    ]
    noise = {"factors": old["noise_root"], "own": torch.zeros(0)}
    return {"motions": motions, "regressions": [regression] * any(motions), "ending": None, **noise}


def _inputs(old: Tree) -> Tree:
    projection, lags, skewed = old["projection"], old["outcome_lags"], old["skewed"].tolist()
    remembered, components = old["remembered"].nonzero()[:, 0].tolist(), projection.shape[1]
    scores = {"columns": skewed, "knots": old["quantiles"], "scores": torch.linspace(-2.5, 2.5, 21)}
    spans = [torch.full((rows, 1), 1 / rows) for rows in (1, 1, 1, 6, 15)]
    terms: list[tuple[str, Tree, int]] = [
        ("Intercept", {}, 1),
        ("Covariates", {}, len(old["labels"])),
        ("NormalScores", scores, len(skewed)),
        ("Components", {"projection": projection}, components * (int(projection.any(1).sum()) > 3)),
        ("CovariateLags", {"columns": remembered}, len(remembered)),
        ("ComponentLags", {"weights": torch.block_diag(*spans)}, 5 * components),
        ("TreatmentLags", {}, 24),
        ("OutcomeLags", {}, lags),
        ("Start", {"lagged": lags > 0}, 3),
        ("Timing", {"most_rows": 24}, 4),
        ("Trend", {}, 1),
        ("RecordSoFar", {}, 3),
    ]
    return {
        "memory": {"rows": 24, "outcomes": max(lags, 1), "projection": projection},
        "terms": [{"type": kind, **fields} for kind, fields, size in terms if size],
        "sizes": [size for *_, size in terms if size],
        **{key: old[key] for key in ("kept", "centre", "scale", "continuous")},
    }


def _architecture(old: Tree, settings: Tree) -> Tree:
    features, names = old["features"], old["features"]["names"]

    def hidden(reads: list[int], *widths: int, recurrent: bool = False) -> Tree:
        return {"reads": reads, "bound": 5.0, "widths": widths, "recurrent": recurrent}

    now = "constant", "covariates", "scores", "outcomes", "position", "calendar"
    previous = [i for i, name in enumerate(names) if name == "treatment lag 1"]
    latest = sorted(_where(features, *now) + previous)
    if "random_slopes" in settings:
        decoder = _linear(old, settings)
    else:
        layers = hidden(_where(features, *set(features["families"]) - {"record"}), 32, 24)
        layers = hidden(latest, 32, recurrent=True) if settings["outcome_lags"] is None else layers
        curved = features["continuous"] if len(features["continuous"]) <= 40 else []
        bumps = {"reads": curved, "knots": (-1.6, -0.8, 0, 0.8, 1.6), "width": 0.5, "height": 3}
        decoder = {"type": "Network", "hidden": layers, "bumps": bumps, "noise_range": 1.5}
        decoder |= {"latent_dim": settings["latent_dim"], "centre": [old["treated_share"]]}
        decoder |= {"stretching": (), "steady": (), "following": (), "effect_bound": torch.inf}
        decoder |= {"effect_start": 1, "effects": [[0]], "free": 1}
    propensity = {"hidden": hidden([*range(len(names))], 12), "calendar_gain": 2, "staying_gain": 8}
    propensity["bumps"] = {"reads": (), "knots": (), "width": 1, "height": 1}
    propensity["noise_range"] = 0
    encoder = {"encoder_reads": latest, "encoder_bound": 5}
    return {"decoder": decoder, "propensity": propensity, **encoder, "cross_fitted": False}


def _linear(old: Tree, settings: Tree) -> Tree:
    features, names, chosen = old["features"], old["features"]["names"], settings["random_slopes"]
    if chosen is None:
        chosen = [c["name"] for c in old["covariates"] if c["varies"] and c["levels"] is None]
        chosen = chosen if len(chosen) <= 12 else []
    labels = [
        c["name"] if c["levels"] is None else f"{c['name']}[{level}]"
        for c in old["covariates"]
        if c["name"] in chosen
        for level in ([None] if c["levels"] is None else c["levels"][1:])
    ]
    shared, lags = _where(features, "constant", "covariates"), _where(features, "outcomes")
    start = [i for i in _where(features, "position") if names[i].endswith("earlier outcome")]
    return {
        "type": "Linear",
        "baseline": shared + lags + start,
        "effect": shared + lags[:1],
        "random": [0, *(i for i in _where(features, "covariates") if names[i] in labels)],
        "priors": settings["priors"]["attributes"],
    }


def _state(old: Tree) -> Tree:
    state = {}
    for name, value in old.items():
        owner, part, *_ = name.split(".")
        if owner == "model" and part not in ("decoder", "likelihood", "prior", "latent"):
            name = name.replace("model", "model.decoder", 1)  # the mixed model's coefficients
        state[f"model.{name}" if owner == "propensity" else name] = value
    if (skip := state.get("model.decoder.skip.weight")) is not None:
        state["model.decoder.stretch.weight"] = skip.new_zeros(len(skip), 0, 6)
        state["model.decoder.steady.weight"] = skip[:, :0, :2]
    else:
        state["model.decoder.further.weight"] = state["model.decoder.effect.weight"][:, :1, :0]
    state["model.propensity.curves.weight"] = state["model.propensity.skip.weight"][:, :0]
    state["model.propensity.staying"] = state["model.propensity.staying"][..., None]
    return state | (
        {"model.latent.rates": torch.tensor([1e-4, 0.52])} if "model.latent.speed" in state else {}
    )
