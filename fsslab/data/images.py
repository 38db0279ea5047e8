"""Reading images as RGB bytes."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from fsslab.data.intensity import UNIT_RANGE, IntensityRange, IntensitySample, estimate_range, sample_intensities
from fsslab.data.raster import Picture, Raster, read_raster
from fsslab.errors import InputError

Size = tuple[int, int]
"""Height, then width."""

_SAMPLED_PIXEL_COUNT = 2**19
_MIN_OPAQUE_FRACTION = 0.25


class ImageSet(list[np.ndarray]):
    """Images as RGB bytes. ``intensity_range`` mapped those that were not bytes, and is ``None`` if all were."""

    intensity_range: IntensityRange | None = None


def describe(picture: Picture, fallback: str) -> str:
    """What to call a picture in a message."""
    return os.fspath(picture) if isinstance(picture, str | os.PathLike) else fallback


def pictures(given: Any) -> Iterable[Picture]:
    """A collection of pictures as it is, and a lone picture as a collection of one."""
    shape: tuple[int, ...] = getattr(given, "shape", ())
    lone = len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4)
    return [given] if lone or isinstance(given, str | os.PathLike | Image.Image) else given


def read_image(picture: Picture, intensity_range: tuple[float, float] | None = None) -> np.ndarray:
    """Read an image as (height, width, 3) bytes. Transparency is composited over white.

    Args:
        picture: A path, a Pillow image or a (height, width[, channels]) array.
        intensity_range: The values to map to 0 and 255, unless the samples are bytes. By default they are estimated
            from this image.
    """
    if intensity_range is not None and not (len(intensity_range) == 2 and intensity_range[0] < intensity_range[1]):
        raise InputError(f"`intensity_range` must be (low, high) with low < high; got {intensity_range!r}.")
    return convert_to_rgb(read_raster(picture), IntensityRange(*intensity_range) if intensity_range else None)


def read_images(sources: Sequence[Picture], reduce_image: Callable[[np.ndarray], np.ndarray] | None = None) -> ImageSet:
    """Read images that belong together, with one intensity range.

    Args:
        sources: Paths, Pillow images or arrays.
        reduce_image: Applied to each decoded image before the next is read, so that only one has its full size. It is
            not applied to an array of RGB bytes, which is not copied.
    """

    def convert_raster(raster: Raster, source: Picture) -> np.ndarray:
        pixels = convert_to_rgb(raster, images.intensity_range)
        is_shared = isinstance(source, np.ndarray) and np.may_share_memory(pixels, source)
        return reduce_image(pixels) if reduce_image and not is_shared else pixels

    images = ImageSet()
    pixels_by_index = {}
    intensities = []
    for index, source in enumerate(sources):
        raster = read_raster(source)
        if needs_intensity_range(raster):
            intensities.append(_sample_raster(raster, len(sources)))
        else:
            pixels_by_index[index] = convert_raster(raster, source)
    images.intensity_range = estimate_range(intensities) if intensities else None
    for index, source in enumerate(sources):
        images.append(
            pixels_by_index[index] if index in pixels_by_index else convert_raster(read_raster(source), source)
        )
    return images


def estimate_shared_range(sources: Sequence[Picture]) -> IntensityRange | None:
    """Return one range for the readable ``sources`` whose samples are not bytes, or ``None`` if there are none."""
    intensities = []
    for source in sources:
        with suppress(InputError):  # it is raised again when that image is used
            if needs_intensity_range(raster := read_raster(source)):
                intensities.append(_sample_raster(raster, len(sources)))
    return estimate_range(intensities) if intensities else None


def needs_intensity_range(raster: Raster) -> bool:
    """Return whether the samples are neither bytes nor palette indices."""
    return raster.palette is None and raster.samples.dtype != np.uint8


def convert_to_rgb(raster: Raster, intensity_range: IntensityRange | None) -> np.ndarray:
    """Return (height, width, 3) bytes. If ``intensity_range`` is ``None``, it is estimated from ``raster``."""
    pixels, opacity = _select_bands(raster)
    if needs_intensity_range(raster):
        if intensity_range is None or (intensity_range == UNIT_RANGE and pixels.dtype.kind in "iu"):
            intensity_range = estimate_range([_sample_raster(raster, 1)])
        is_missing = False if raster.nodata is None else pixels == raster.nodata
        pixels = intensity_range.convert_to_bytes(pixels)
        pixels[is_missing] = 0
    if raster.is_inverted:
        pixels = ~pixels
    if pixels.shape[2] == 2:
        pixels = np.pad(pixels, ((0, 0), (0, 0), (0, 1)))
    if opacity is not None:
        pixels = (pixels * opacity + 255 * (1 - opacity)).round().astype(np.uint8)
    return np.ascontiguousarray(pixels) if pixels.shape[2] == 3 else pixels.repeat(3, axis=2)


def resize_image(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Stretch with Pillow's antialiased bilinear filter, as the segmentation benchmark does."""
    if pixels.shape[:2] == size:
        return pixels
    return np.asarray(Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BILINEAR))


def as_size(size: int | Size, least: int = 1, most: int = 4096) -> Size:
    sides = np.ravel(size)
    if len(sides) not in (1, 2) or sides.dtype.kind not in "iu" or sides.min() < least or sides.max() > most:
        raise InputError(f"An image size is one side or (height, width), from {least} to {most}; not {size!r}.")
    return int(sides[0]), int(sides[-1])


def _select_bands(raster: Raster) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the first three bands at most, and the (height, width, 1) opacity from 0 to 1 if there is transparency.

    Files declare spectral bands as alpha too. Unlike a band, alpha is fully opaque in much of its nonzero area.
    """
    colour, alpha = raster.split_alpha()
    if alpha is None or alpha.min() == alpha.max():
        return colour[..., :3], None
    opaque_value = alpha.max()
    is_full_scale = opaque_value in (1, 255, 65535)
    if is_full_scale and np.count_nonzero(alpha == opaque_value) >= _MIN_OPAQUE_FRACTION * np.count_nonzero(alpha):
        return colour, alpha[..., None].clip(min=0) / np.float32(opaque_value)
    return (raster.samples if colour.shape[2] == 1 else colour), None


def _sample_raster(raster: Raster, image_count: int) -> IntensitySample:
    bands, opacity = _select_bands(raster)
    if opacity is not None:
        bands = bands[opacity[..., 0] > 0][None]
    return sample_intensities(bands, raster.nodata, max(_SAMPLED_PIXEL_COUNT // image_count, 256))
