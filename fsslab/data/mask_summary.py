"""The statistics of one mask from which the encoding of a set of masks is inferred."""

__lazy_modules__ = ["scipy.ndimage"]

from typing import Any, NamedTuple, Self

import numpy as np
from scipy.ndimage import find_objects, label

from fsslab.data.mask_plane import MaskPlane, MaskValue, ValueRuns, read_mask_plane
from fsslab.data.raster import Picture
from fsslab.data.soft_masks import estimate_levels, is_soft, quantise_plane

MIN_INSTANCE_COUNT = 5
"""A mask with fewer values is no evidence of instance ids."""


class Region(NamedTuple):
    """The pixels of a mask that have one value.

    Attributes:
        value: The stored number or colour.
        palette_index: The index, in a palette image.
        area_fraction: The fraction of the pixels that have the value. In a soft mask, only flat areas count.
        border_fraction: The fraction of the outermost pixels that have the value.
        is_connected: Whether the pixels are one component. It is computed only if there may be instance ids.
    """

    value: MaskValue
    palette_index: int | None
    area_fraction: float
    border_fraction: float
    is_connected: bool = False


class MaskSummary(NamedTuple):
    """JSON-compatible statistics of a mask.

    Attributes:
        name: The name of the mask in error messages.
        regions: One for each distinct value, or for each level of a soft mask.
        is_soft: Whether the mask has blended values.
        is_lossy: Whether it is a JPEG file.
        is_array: Whether it was passed as an array.
        dtype: The name of the samples' type.
    """

    name: str
    regions: list[Region]
    is_soft: bool
    is_lossy: bool
    is_array: bool
    dtype: str

    @classmethod
    def from_json(cls, fields: Any) -> Self:
        summary = cls(*fields)
        return summary._replace(regions=[Region(tuple(region[0]), *region[1:]) for region in summary.regions])


def summarise_mask(source: Picture) -> MaskSummary:
    """Read a mask and return its statistics."""
    return summarise_plane(read_mask_plane(source), isinstance(source, np.ndarray))


def summarise_plane(plane: MaskPlane, is_array: bool) -> MaskSummary:
    """Return the statistics of a decoded mask. ``is_array`` is whether it was passed as an array."""
    has_soft_values = is_soft(plane)
    regions = _find_soft_regions(plane) if has_soft_values else _find_exact_regions(plane)
    raster = plane.raster
    return MaskSummary(raster.name, regions, has_soft_values, raster.is_lossy, is_array, raster.samples.dtype.name)


def _find_soft_regions(plane: MaskPlane) -> list[Region]:
    levels = estimate_levels(plane)
    border = _get_border(quantise_plane(plane, list(levels)))
    return [
        Region(value, None, pixel_count / plane.keys.size, float(np.mean(border == index)))
        for index, (value, pixel_count) in enumerate(levels.items())
    ]


def _find_exact_regions(plane: MaskPlane) -> list[Region]:
    keys = plane.keys if plane.indices is None else plane.indices
    runs = plane.runs if plane.indices is None else ValueRuns(keys)
    value_count = len(runs.keys)
    border = np.searchsorted(runs.keys, _get_border(keys))
    columns = (
        plane.get_values(runs.first_indices),
        [None] * value_count if plane.indices is None else runs.keys.tolist(),
        (runs.pixel_counts / keys.size).tolist(),
        (np.bincount(border, minlength=value_count) / len(border)).tolist(),
        _find_connected_keys(runs) if value_count > MIN_INSTANCE_COUNT else [False] * value_count,
    )
    return [Region(*fields) for fields in zip(*columns, strict=True)]


def _find_connected_keys(runs: ValueRuns) -> list[bool]:
    labels = runs.map_keys(np.arange(1, len(runs.keys) + 1, dtype=np.int32))
    boxes = enumerate(find_objects(labels), 1)
    return [label(labels[box] == index, np.ones((3, 3)))[1] == 1 for index, box in boxes]


def _get_border(array: np.ndarray) -> np.ndarray:
    return np.concatenate([array[0], array[-1], array[:, 0], array[:, -1]])
