"""The error that bad input raises, and the checks that every layer shares."""

import inspect
from collections.abc import Callable, Collection, Mapping
from numbers import Integral, Real
from typing import Any


class InputError(ValueError):
    """Something that the user gave is unusable. The message names it and the remedy."""


def require_choice(what: str, value: object, choices: Collection[Any]) -> None:
    if value not in list(choices):
        raise InputError(f"Unknown {what} {value!r}. Choose from: {', '.join(map(str, choices))}.")


def require_count(what: str, value: object, least: int = 1, most: int | None = None) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{what} must be a whole number of at least {least}, not {value!r}.")
    if most is not None and int(value) > most:
        raise InputError(f"{what} is {int(value):,}, and the limit is {most:,}. Use fewer.")


def require_positive(what: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < float("inf"):
        raise InputError(f"{what} must be a positive number, not {value!r}.")


def call_with_options[T](function: Callable[..., T], options: Mapping[str, Any], *args: Any) -> T:
    """``function(*args, **options)``, where a mistyped option is answered with the real ones."""
    known = list(inspect.signature(function).parameters)[len(args) :]
    if unknown := [name for name in options if name not in known]:
        raise InputError(f"Unknown option {unknown[0]!r}. The options here are: {', '.join(known) or 'none'}.")
    return function(*args, **options)
