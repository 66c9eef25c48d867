"""Treatments and contrasts as the command's options write them."""

from __future__ import annotations

import re
from argparse import Namespace
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import cdvae_pyro as cp

if TYPE_CHECKING:
    from cdvae_pyro.panel.kinds import Kind
    from cdvae_pyro.terms.contrasts import Contrast
    from cdvae_pyro.terms.treatment import Treatment

_SHIFT = re.compile(r"observed *([-+*]) *([0-9]*\.?[0-9]+(?:e-?[0-9]+)?)")


def kinds(given: list[tuple[str, str]]) -> list[Kind]:
    """The treatments that ``--treatment``, ``--arms`` and ``--dose`` name, in their order."""
    make: dict[str, Any] = {
        "treatment": str,
        "arms": lambda text: cp.Arms(*text.split("=", 1)),
        "dose": cp.Dose,
    }
    return [make[option](text) for option, text in given]


def chances(texts: list[str] | None, given: list[Kind]) -> Any:
    """What ``--probability`` says, as the library's keyword."""

    def one(text: str) -> str | float:
        try:
            return float(text)
        except ValueError:
            return text

    if not texts:
        return None
    if not isinstance(given[0], cp.Arms):
        return one(texts[-1])
    if not all("=" in text for text in texts):
        raise cp.SettingError("With --arms, repeat --probability as ARM=VALUE for each arm.")
    return {arm: one(value) for arm, _, value in (text.rpartition("=") for text in texts)}


def as_options(treatments: Iterable[Kind]) -> str:
    """The inverse of :func:`kinds`, but for any reference."""
    return " ".join(
        f"--treatment {k}" if isinstance(k, str) else f"--{type(k).__name__.lower()} {k.column}"
        for k in treatments
    )


def need_names(panel: cp.Panel, options: Namespace) -> bool:
    """Whether results must say which contrast they are of."""
    return bool(options.set or options.versus) or not isinstance(panel.columns.treatment, str)


def contrasts(kind: Treatment, options: Namespace) -> list[Contrast]:
    """The contrast that ``--set`` and ``--versus`` name, or else the standard ones."""
    from cdvae_pyro.terms.contrasts import read_contrasts

    return read_contrasts(kind, **sides(kind, options))


def sides(kind: Treatment, options: Namespace) -> dict[str, Any]:
    """``--set`` and ``--versus`` as the library's keywords."""
    return {
        "treatment": _side(kind, options.set, _value),
        "versus": _side(kind, options.versus, _value),
    }


def plans(kind: Treatment, options: Namespace) -> dict[str, Any] | None:
    """``--plan`` and ``--plan-versus``, each named as it was typed."""
    both = options.plan, options.plan_versus
    if not any(both):
        return None
    if not all(both) or both[0] == both[1]:
        raise cp.SettingError("Give --plan and --plan-versus together, with two different plans.")
    return {f"the plan {' '.join(texts)}": _side(kind, texts, _steps) for texts in both}


def before_fitting(panel: cp.Panel, options: Namespace) -> list[Contrast]:
    """The :func:`contrasts` that this panel's fit will have, so that a slip costs no training."""
    from cdvae_pyro.queries.regimen import read_plans
    from cdvae_pyro.terms.treatment import Treatment, check_varies

    check_varies(panel)
    if asked := plans(kind := Treatment.learn(panel), options):
        read_plans(kind, panel, asked, {}, options.horizon, 1)
    return contrasts(kind, options)


def _side(kind: Treatment, texts: list[str] | None, read: Callable[[str], Any]) -> Any:
    found: dict[str, Any] = {}
    for text in texts or ():
        name = next((name for name in kind.names if text.startswith(f"{name}=")), None)
        if name is None and kind.event_shape:
            if texts == ["observed"]:
                return text
            raise cp.SettingError(f"Write {text!r} as COLUMN=VALUE, with one of {kind.names}.")
        if (name or kind.names[0]) in found:
            raise cp.SettingError(f"{name or kind.names[0]!r} is set twice on one side.")
        found[name or kind.names[0]] = read(text[len(name) + 1 :] if name else text)
    return found or None


def _steps(text: str) -> Any:
    values = [_value(step.strip()) for step in text.split(",")]
    return values if len(values) > 1 else values[0]


def _value(text: str) -> Any:
    if not (shift := _SHIFT.fullmatch(text)):
        return text
    sign, number = shift.groups()
    return cp.Shift(times=float(number)) if sign == "*" else cp.Shift(by=float(sign + number))
