"""The values that one mask stores, before they are interpreted as classes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fsslab.data.raster import Picture, Raster, read_raster
from fsslab.errors import InputError

MaskValue = tuple[Any, ...]
"""One number, or the three numbers of a colour that is not grey."""

MAX_CLASS_COUNT = 32
MAX_CLASS_INDEX = 63
"""Larger values are grey levels, beside which 255 is a class and not the ignore index."""

_BYTES = np.arange(256)


@dataclass(frozen=True)
class MaskPlane:
    """A mask whose transparent pixels are 0.

    Attributes:
        samples: (height, width, 1 or 3) values. For a palette image they are its colours.
        indices: The (height, width) indices, if the mask is a palette image whose index 0 may be the background.
        raster: The decoded image.
    """

    samples: np.ndarray
    indices: np.ndarray | None
    raster: Raster

    @cached_property
    def keys(self) -> np.ndarray:
        """One number for each pixel, which is equal where the samples are."""
        if self.samples.shape[2] == 1:
            return self.samples[..., 0]
        dtype = np.int32 if self.samples.dtype == np.uint8 else np.int64
        shift = 8 if self.samples.dtype == np.uint8 else 21
        red, green, blue = np.moveaxis(self.samples, 2, 0)
        return (red.astype(dtype) << shift | green.astype(dtype)) << shift | blue.astype(dtype)

    @cached_property
    def runs(self) -> "ValueRuns":
        return ValueRuns(self.keys)

    @cached_property
    def is_flat(self) -> np.ndarray:
        """Where a pixel equals its four neighbours."""
        return np.logical_and.reduce([neighbour == self.keys for neighbour in get_neighbours(self.keys)])

    def get_values(self, pixel_indices: np.ndarray) -> list[MaskValue]:
        """Return the values at some indices into the flattened mask."""
        return list(map(as_mask_value, self.samples[np.unravel_index(pixel_indices, self.keys.shape)].tolist()))


class ValueRuns:
    """The run-length code of a 2D array. A mask has few runs, so sorting them is much faster than sorting pixels.

    Attributes:
        keys: The distinct values, in increasing order.
        first_indices: The first occurrence of each, as an index into the flattened array.
        pixel_counts: The number of occurrences of each.
    """

    def __init__(self, array: np.ndarray) -> None:
        flattened = array.ravel()
        starts = np.concatenate([[0], np.flatnonzero(flattened[1:] != flattened[:-1]) + 1])
        self.keys, first_runs, self._key_indices = np.unique(flattened[starts], return_index=True, return_inverse=True)
        self._lengths = np.diff(starts, append=flattened.size)
        self._shape = array.shape
        self.first_indices = starts[first_runs]
        self.pixel_counts = np.bincount(self._key_indices, self._lengths).astype(int)

    def map_keys(self, table: np.ndarray) -> np.ndarray:
        """Return the array with ``table[i]`` in place of ``keys[i]``."""
        return np.repeat(table[self._key_indices], self._lengths).reshape(self._shape)


def read_mask_plane(source: Picture, fallback_name: str = "A mask") -> MaskPlane:
    """Decode a path, a Pillow image or an array. ``fallback_name`` names it in error messages if it is not a path."""
    raster = read_raster(source, fallback_name)
    if raster.samples.dtype.kind == "f" and not np.isfinite(raster.samples).all():
        raise InputError(f"{raster.name} holds NaN or infinite values. Replace them with numbers.")
    if raster.palette is not None and (raster.palette[:256, :3].T.tolist() == [_BYTES[::-1].tolist()] * 3):
        return MaskPlane(raster.samples, None, raster)  # an inverting lookup table only changes the display
    colour, alpha = raster.split_alpha()
    if colour.shape[2] not in (1, 3):
        raise InputError(f"{raster.name} has {colour.shape[2]} bands. Save it with one value or colour for each class.")
    if colour.dtype == bool:
        colour = colour.view(np.uint8).clip(max=1)
    if colour.shape[2] == 3 and all(np.array_equal(colour[..., 0], colour[..., band]) for band in (1, 2)):
        colour = colour[..., :1]
    if colour.shape[2] == 3 and colour.dtype.kind == "f":
        colour = (colour * (255 if colour.max() <= 1 else 1)).round().clip(0, 255).astype(np.uint8)
    indices = raster.samples[..., 0] if _has_class_indices(raster, colour, alpha) else None
    return MaskPlane(colour if alpha is None else _apply_alpha(colour, alpha, raster), indices, raster)


def as_mask_value(channels: Any) -> MaskValue:
    """Return the canonical form of one or three numbers: whole numbers are ``int``, and a grey is one number."""
    value = tuple(int(number) if number == int(number) else number for number in channels)
    return value[:1] if len(set(value)) == 1 else value


def format_mask_value(value: MaskValue) -> str:
    """Return the name of the class that has ``value``."""
    return f"class {value[0]}" if len(value) == 1 else "#{:02x}{:02x}{:02x}".format(*value)


def get_neighbours(array: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the upper, lower, left and right neighbour of each element of a 2D array, with replicated borders."""
    padded = np.pad(array, 1, mode="edge")
    return padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]


def _has_class_indices(raster: Raster, colour: np.ndarray, alpha: np.ndarray | None) -> bool:
    """Return false for a palette that an encoder made from greys such as 0, 1 and 255, or with its own background."""
    if raster.palette is None or alpha is None:
        return False
    is_quantised_grey = colour.shape[2] == 1 and ((colour > 0) & (colour <= MAX_CLASS_COUNT)).any()
    return not is_quantised_grey and bool(np.isin(raster.samples[alpha == 0], (0, 255)).all())


def _apply_alpha(colour: np.ndarray, alpha: np.ndarray, raster: Raster) -> np.ndarray:
    """Return 0 where the mask is transparent. Black strokes and a cut-out photograph become white."""
    if alpha.min() == alpha.max():
        is_blank = not alpha.max() and (colour == colour[0, 0]).all()
        return np.zeros_like(colour) if is_blank else colour
    opacities = np.unique(alpha[alpha > 0])
    is_visible = alpha > 0 if len(opacities) <= 2 else alpha >= opacities[-1] / 2
    visible = MaskPlane(colour[is_visible][None], None, raster)
    pixel_counts = np.sort(visible.runs.pixel_counts)
    is_photograph = pixel_counts[:-MAX_CLASS_COUNT].sum() > 0.2 * pixel_counts.sum()
    is_one_stroke = len(opacities) > 2 and np.ptp(visible.samples, axis=1).max() <= visible.samples.max() / 8
    if is_photograph or not visible.samples.any():
        return is_visible[..., None] * np.uint8(255)
    if is_one_stroke:  # premultiplied alpha has rounded the colour of its soft edge
        return is_visible[..., None] * colour[np.unravel_index(alpha.argmax(), alpha.shape)]
    return colour * is_visible[..., None]
