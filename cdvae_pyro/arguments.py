"""Checks of the arguments that several calls share."""

from collections.abc import Collection, Hashable
from numbers import Integral, Real

from cdvae_pyro.errors import LimitError, SettingError

#: The most draws of one result, and the most values (rows × draws) held in memory at once.
MOST_DRAWS, MOST_VALUES = 20_000, 200_000_000
#: The most steps of a plan.
MOST_STEPS = 1000


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Refuse a value that is not one of the choices."""
    if not isinstance(value, Hashable) or value not in choices:
        raise SettingError(f"{name} must be one of {list(choices)}, not {value!r}.")


def check_whole(name: str, value: object, least: int, most: int) -> None:
    """Refuse what is not a whole number in a range."""
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not whole or not least <= value <= most:  # type: ignore[operator]
        raise SettingError(
            f"{name} must be a whole number from {least} to {most:,}, not {value!r}."
        )


def check_seed(seed: object) -> None:
    """Refuse what is not a seed."""
    if not isinstance(seed, Integral) or int(seed) < 0:
        raise SettingError(f"seed must be a whole number from 0 up, not {seed!r}.")


def check_draws(draws: int, seed: int) -> None:
    """Refuse a number of draws or a seed that cannot be used."""
    check_whole("draws", draws, 1, MOST_DRAWS)
    check_seed(seed)


def check_prob(prob: object) -> None:
    """Refuse what cannot be an interval's probability."""
    if not isinstance(prob, Real) or not 0 < float(prob) < 1:
        raise SettingError(f"prob must lie strictly between 0 and 1, such as 0.9, not {prob!r}.")


def check_size(rows: int, draws: int, mend: str) -> None:
    """Refuse an array of draws that is past the limit."""
    if rows * draws > MOST_VALUES:
        raise LimitError(
            f"{rows:,} × {draws:,} draws is past the limit of {MOST_VALUES:,} values. {mend}"
        )
