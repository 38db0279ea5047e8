"""Masks whose values are not exact, because of antialiasing, interpolation or lossy compression."""

__lazy_modules__ = ["scipy.ndimage"]

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import binary_dilation, binary_erosion, maximum_filter, minimum_filter

from fsslab.data.mask_plane import MAX_CLASS_COUNT, MaskPlane, MaskValue, ValueRuns, as_mask_value, get_neighbours
from fsslab.errors import InputError

TOLERANCE = 1 / 8
"""The largest difference between two inexact values of one class, as a fraction of the largest value."""

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
_MIN_FLAT_FRACTION = 0.25
_MAX_HALF_TONE_FRACTION = 0.25
_MIN_BLENDED_FRACTION = 0.7
_MIN_PIXEL_COUNT = 12
_MIN_NOISE_VALUE_COUNT = 8


def is_soft(plane: MaskPlane) -> bool:
    """Return whether a mask has blended values.

    A blended value fills no area. Unlike a thin class, most of its pixels lie between two opposite neighbours, are
    noise beside a similar value, or, in a black and white mask, are scattered along the edges or touch another such
    value.
    """
    if plane.raster.is_lossy:
        return True
    runs = plane.runs
    if len(runs.keys) <= 2 or _holds_small_integers(plane):
        return False
    if plane.is_flat.mean() < _MIN_FLAT_FRACTION:
        return len(runs.keys) > MAX_CLASS_COUNT + 2
    is_thin_key = ~np.isin(runs.keys, ValueRuns(plane.keys[plane.is_flat][None]).keys)
    if not is_thin_key.any():
        return False
    is_thin = runs.map_keys(is_thin_key)
    brightness = compute_brightness(plane.samples)
    steps = np.stack([neighbour[is_thin] - brightness[is_thin] for neighbour in get_neighbours(brightness)])
    flat_values = set(plane.get_values(runs.first_indices[~is_thin_key]))
    is_black_and_white = flat_values == {(0,), (255,)}
    is_blended = np.zeros(steps.shape[1], bool)
    if is_thin_key.sum() > 1 and len(is_blended) >= _MIN_PIXEL_COUNT:
        is_blended |= (steps[0] * steps[1] < 0) | (steps[2] * steps[3] < 0)
        if is_thin_key.sum() > 2 and plane.samples.shape[2] == 1 and flat_values <= {(0,), (runs.keys[-1].item(),)}:
            has_thin_neighbour = np.stack([neighbour[is_thin] for neighbour in get_neighbours(is_thin)])
            is_blended |= (has_thin_neighbour & (steps != 0)).any(axis=0)
    if is_thin_key.sum() >= (2 if is_black_and_white else _MIN_NOISE_VALUE_COUNT):
        is_blended |= ((steps != 0) & (np.abs(steps) < brightness.max() * TOLERANCE / 2)).any(axis=0)
    if is_black_and_white:
        is_blended |= _find_stray_edge_pixels(plane, is_thin)[is_thin]
    return bool(is_blended.mean() > _MIN_BLENDED_FRACTION)


def estimate_levels(plane: MaskPlane) -> dict[MaskValue, int]:
    """Return the values from which a soft mask was blended, each with the number of pixels that it fills.

    An object that is too thin to fill an area is represented by its most extreme value, with a count of 0.
    """
    tolerance = TOLERANCE * float(plane.samples.max())
    remaining = plane.samples[_find_plateaus(plane, tolerance)]
    levels: dict[MaskValue, int] = {}
    while len(remaining) and len(levels) <= MAX_CLASS_COUNT:
        runs = MaskPlane(remaining[None], None, plane.raster).runs
        mode = remaining[runs.first_indices[runs.pixel_counts.argmax()]]
        is_near = (np.abs(remaining - mode.astype(np.float32)) <= tolerance).all(axis=1)
        if is_near.sum() < _MIN_PIXEL_COUNT + 0.0005 * plane.keys.size:
            break
        levels.setdefault(_snap_value(as_mask_value(mode.tolist()), tolerance), int(is_near.sum()))
        remaining = remaining[~is_near]
    levels = levels or {(0,): 1}
    if len(levels) == 1:
        (level,) = levels
        distances = np.abs(compute_brightness(plane.samples) - compute_brightness(np.array(level)))
        (extreme,) = plane.get_values(distances.argmax(keepdims=True).ravel())
        if compute_distance(extreme, level) > tolerance:
            levels.setdefault(_snap_value(extreme, tolerance), 0)
    _require_few_half_tones(plane, list(levels), tolerance)
    return levels


def quantise_plane(plane: MaskPlane, levels: Sequence[MaskValue]) -> np.ndarray:
    """Return the (height, width) index of each pixel's level. Two levels are separated halfway, by brightness."""
    if len(levels) == 2:
        first, second = (compute_brightness(np.array(level)) for level in levels)
        is_bright = compute_brightness(plane.samples) >= (first + second) / 2
        return (is_bright == (second > first)).astype(np.uint8)
    nearest = _find_nearest_level(plane, levels)
    return _find_nearest_level(plane, levels, nearest)


def compute_brightness(samples: np.ndarray) -> np.ndarray:
    """Return the float32 luma of (..., 1 or 3) samples. JPEG stores it at a higher resolution than colour."""
    return samples[..., 0].astype(np.float32) if samples.shape[-1] == 1 else samples.astype(np.float32) @ _LUMA_WEIGHTS


def compute_distance(first: MaskValue, second: MaskValue) -> float:
    """Return the largest difference between the channels of two values."""
    return float(np.abs(np.subtract(first, second)).max())


def _holds_small_integers(plane: MaskPlane) -> bool:
    keys = plane.runs.keys
    return plane.samples.shape[2] == 1 and bool((((keys <= MAX_CLASS_COUNT) | (keys == 255)) & (keys % 1 == 0)).all())


def _find_stray_edge_pixels(plane: MaskPlane, is_thin: np.ndarray) -> np.ndarray:
    """Return the pixels that touch both black and white, unless they form a whole outline, as a class can."""
    is_black = plane.keys == 0
    is_white = ~is_black & ~is_thin
    is_near_black, is_near_white = (binary_dilation(area, np.ones((3, 3))) for area in (is_black, is_white))
    return is_near_black & is_near_white & (np.count_nonzero(is_white & is_near_black) > np.count_nonzero(is_thin))


def _find_plateaus(plane: MaskPlane, tolerance: float) -> np.ndarray:
    """Return where the mask is locally constant. JPEG leaves noise everywhere in a small or coloured object."""
    if not plane.raster.is_lossy and plane.samples.shape[2] == 1:
        return plane.is_flat
    ranges = maximum_filter(plane.samples, (5, 5, 1)) - minimum_filter(plane.samples, (5, 5, 1))
    return (ranges <= tolerance / 2).all(axis=2)


def _snap_value(value: MaskValue, tolerance: float) -> MaskValue:
    """Return black or white for a value that is within ``tolerance`` of it."""
    snapped = (extreme for extreme in ((0,), (255,)) if compute_distance(value, extreme) <= tolerance)
    return next(snapped, as_mask_value(value))


def _find_nearest_level(plane: MaskPlane, levels: Sequence[MaskValue], initial: np.ndarray | None = None) -> np.ndarray:
    """Given an ``initial`` result, prefer levels that fill an area nearby: an edge can blend into a third level."""
    samples = plane.samples.astype(np.float32)
    nearest = np.zeros(samples.shape[:2], np.uint8)
    min_distances = np.full(nearest.shape, np.inf, np.float32)
    for index, level in enumerate(levels):
        distances = np.abs(samples - np.array(level, np.float32)).mean(axis=2)
        if initial is not None:
            is_near_area = binary_dilation(binary_erosion(initial == index, np.ones((3, 3))), iterations=4)
            distances[~is_near_area] += samples.max()
        nearest[distances < min_distances] = index
        np.minimum(min_distances, distances, out=min_distances)
    return nearest


def _require_few_half_tones(plane: MaskPlane, levels: Sequence[MaskValue], tolerance: float) -> None:
    if plane.samples.max() < MAX_CLASS_COUNT and plane.raster.is_lossy:
        return  # noise or blurred indices, which only the other masks can tell apart
    brightness = compute_brightness(plane.samples)
    is_half_tone = np.ones(brightness.shape, bool)
    for level in levels:
        is_half_tone &= np.abs(brightness - compute_brightness(np.array(level))) > tolerance
    is_textured = (len(levels) > 2 or (0,) not in levels) and plane.is_flat.mean() < _MIN_FLAT_FRACTION
    if is_textured or is_half_tone.mean() > _MAX_HALF_TONE_FRACTION:
        raise InputError(
            f"{plane.raster.name} is largely half-tones, like a photograph. Check that image and mask are not swapped."
        )
