"""A measured value with its uncertainty."""

__lazy_modules__ = ["scipy.special"]

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr, stdtrit

_MAX_DECIMAL_COUNT = 6


@dataclass(frozen=True)
class Estimate:
    """A value, its standard error, and the degrees of freedom of that error."""

    value: float
    error: float
    freedom: float = math.inf

    @property
    def margin(self) -> float:
        """Half the width of the 95% interval."""
        return float(stdtrit(self.freedom, 0.975)) * self.error

    @property
    def interval(self) -> tuple[float, float]:
        return self.value - self.margin, self.value + self.margin

    @property
    def p_value(self) -> float:
        """Of the two-sided t-test against zero."""
        if self.error == 0:
            return float(self.value == 0)
        return float(2 * stdtr(self.freedom, -abs(self.value) / self.error))

    def __str__(self) -> str:
        """Format with one decimal, or with two significant digits of a margin (else of a value) that needs more."""
        margin = self.margin
        resolution = margin if margin > 0 else abs(self.value)
        threshold = 1 if abs(self.value) < 1 else 0.1
        decimal_count = 1 - math.floor(math.log10(resolution)) if 0 < resolution < threshold else 1
        is_fixed_point = decimal_count <= _MAX_DECIMAL_COUNT
        value_format, margin_format = [f".{decimal_count}f"] * 2 if is_fixed_point else (".4g", ".2g")
        return f"{self.value:{value_format}}" + ("" if math.isnan(margin) else f" ± {margin:{margin_format}}")


def average(estimates: Iterable[Estimate]) -> Estimate:
    """Return the mean of independent estimates, such as those of several domains.

    Its degrees of freedom follow the Welch-Satterthwaite equation, (Σ eᵢ²)² / Σ (eᵢ⁴ / νᵢ) for standard errors eᵢ.
    """
    values, errors, freedoms = np.array([(e.value, e.error, e.freedom) for e in estimates]).T
    total_error = math.hypot(*errors)
    freedom = freedoms.sum()  # has no effect on the interval if the error is zero or NaN
    if total_error > 0:
        with np.errstate(divide="ignore"):
            freedom = 1 / np.sum((errors[errors > 0] / total_error) ** 4 / freedoms[errors > 0])
    return Estimate(float(values.mean()), total_error / len(values), float(freedom))


def sample_mean(values: Sequence[float] | np.ndarray) -> Estimate:
    """The mean of independent draws."""
    n = len(values)
    error = float(np.std(values, ddof=1)) / math.sqrt(n) if n > 1 else math.nan
    return Estimate(float(np.mean(values)), error, n - 1)
