"""Mapping samples of any numeric type to bytes, with one range for all images that belong together."""

from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np

_TAIL_FRACTION = 0.005
_FILL_GAP_RATIO = 4
_BLOCK_SIZE = 3


class IntensityRange(NamedTuple):
    """The sample values that are mapped to 0 and to 255."""

    low: float
    high: float

    def convert_to_bytes(self, samples: np.ndarray) -> np.ndarray:
        """Map ``samples`` linearly. Values outside the range are clipped, and NaN becomes 0."""
        scaled = samples.astype(np.result_type(samples.dtype, np.float32))
        np.fmin(np.fmax(scaled, self.low, out=scaled), self.high, out=scaled)
        scaled -= self.low
        scaled *= 255 / (self.high - self.low)
        return scaled.round(out=scaled).astype(np.uint8)


UNIT_RANGE = IntensityRange(0, 1)
BYTE_RANGE = IntensityRange(0, 255)


class IntensitySample(NamedTuple):
    """The statistics of one image from which a range is estimated.

    Attributes:
        values: The finite values other than nodata, on a regular grid.
        area_extremes: The lowest and the highest value that a whole textured block reaches, if there is such a block.
            A small object does this, and neither a hot pixel nor a fill value does.
    """

    values: np.ndarray
    area_extremes: list[float]


def sample_intensities(samples: np.ndarray, nodata: float | None, max_pixel_count: int) -> IntensitySample:
    """Return the statistics of a (height, width, channels) array, with about ``max_pixel_count`` pixels at most."""
    stride = int(np.ceil((samples.shape[0] * samples.shape[1] / max_pixel_count) ** 0.5))
    values = samples[::stride, ::stride].ravel()
    values = values[np.isfinite(values) & (values != nodata if nodata is not None else True)]
    height, width = (length - length % _BLOCK_SIZE for length in samples.shape[:2])
    offsets = product(range(_BLOCK_SIZE), repeat=2)
    planes = [samples[row:height:_BLOCK_SIZE, column:width:_BLOCK_SIZE] for row, column in offsets]
    minima, maxima = (reduce(function, planes) for function in (np.minimum, np.maximum))
    is_textured = (minima < maxima) & np.isfinite(minima) & np.isfinite(maxima)
    if not is_textured.any():
        return IntensitySample(values, [])
    return IntensitySample(values, [float(maxima[is_textured].min()), float(minima[is_textured].max())])


def estimate_range(samples: Sequence[IntensitySample]) -> IntensityRange:
    """Return the range for the pooled results of ``sample_intensities``.

    Values in 0-1 or 0-255 keep their meaning, as do bytes that were widened to 16 bits. Other values are scaled by
    their range without outliers and fill values, from 0 unless they all lie far above it.
    """
    values = np.sort(np.concatenate([sample.values for sample in samples]))
    if not values.size:
        return BYTE_RANGE
    if values.dtype == np.uint16 and values[-1] and not (values % 257).any():
        return IntensityRange(0, 65535)
    is_float = values.dtype.kind == "f"
    if _is_nominal(values[0], values[-1], UNIT_RANGE, is_float):
        return UNIT_RANGE
    if not is_float and _is_nominal(values[0], values[-1], BYTE_RANGE, is_float):
        return BYTE_RANGE
    area_extremes = [extreme for sample in samples for extreme in sample.area_extremes]
    low, high = _find_robust_bounds(values.astype(np.float64), area_extremes)
    for nominal in (UNIT_RANGE, BYTE_RANGE):
        if _is_nominal(low, high, nominal, is_float):
            return nominal
    if low == high:  # a constant image becomes mid-grey
        return IntensityRange(low - abs(low), high + abs(high))
    return IntensityRange(0 if 0 < low < high / 2 else low, high)


def _is_nominal(low: float, high: float, nominal: IntensityRange, is_float: bool) -> bool:
    """Return whether values fit ``nominal``. Floats that use under a sixteenth of it are in other units."""
    return low >= 0 and high <= nominal.high and not (is_float and 0 < high < nominal.high / 16)


def _find_robust_bounds(values: np.ndarray, area_extremes: Sequence[float]) -> tuple[float, float]:
    """Return the bounds of sorted ``values`` without outliers, and without a fill value at either end."""
    core = _trim_tails(values)
    interior = core[(core > core[0]) & (core < core[-1])]
    has_low_fill = _is_fill(core[0], core[core > core[0]], interior)
    has_high_fill = _is_fill(core[-1], core[core < core[-1]], interior)
    if has_low_fill or has_high_fill:
        is_fill = (has_low_fill & (values <= core[0])) | (has_high_fill & (values >= core[-1]))
        remaining = values[~is_fill]
        low, high = _exclude_outliers(
            remaining, [value for value in area_extremes if remaining[0] <= value <= remaining[-1]]
        )
        margin = (high - low) / 8  # keeps a large constant area distinct from the clipped fill value
        low -= margin * (has_low_fill and np.mean(remaining == low) > 0.05 and low != 0)
        high += margin * (has_high_fill and np.mean(remaining == high) > 0.05)
        return low, high
    return _exclude_outliers(values, area_extremes)


def _is_fill(extreme: float, others: np.ndarray, interior: np.ndarray) -> bool:
    """Return whether the value ``extreme`` is much further from the sorted other values than they are wide."""
    reference = interior if interior.size and interior[0] < interior[-1] else others
    if not reference.size or reference[0] == reference[-1]:
        return False
    low, high = _exclude_outliers(reference)
    return bool(np.abs(reference[[0, -1]] - extreme).min() > _FILL_GAP_RATIO * (high - low))


def _exclude_outliers(values: np.ndarray, area_extremes: Sequence[float] = ()) -> tuple[float, float]:
    """Return the bounds of the sorted ``values`` within one span of their central 99% and ``area_extremes``."""
    trusted = [*_trim_tails(values)[[0, -1]], *area_extremes]
    low = min(trusted)
    high = max(trusted)
    if low < high:
        values = values[(values >= 2 * low - high) & (values <= 2 * high - low)]
    return float(min(values[0], low)), float(max(values[-1], high))


def _trim_tails(values: np.ndarray) -> np.ndarray:
    tail_count = min(int(np.ceil(_TAIL_FRACTION * len(values))), (len(values) - 1) // 2)
    return values[tail_count : len(values) - tail_count]
