"""Masks as pictures that people can look at."""

import numpy as np
from PIL import Image, ImageColor

from fsslab.data.raster import Raster

COLOURS = "#e69f00", "#56b4e9", "#009e73", "#f0e442", "#0072b2", "#d55e00", "#cc79a7", "#ffffff"
"""Okabe and Ito's, which colour-blind eyes tell apart. Class 1 has the first, and they repeat."""

_PALETTE = np.array([(0, 0, 0), *(ImageColor.getrgb(COLOURS[i % len(COLOURS)]) for i in range(255))], np.uint8)


def mask_picture(mask: np.ndarray) -> Image.Image:
    """One class is white. Class numbers are kept as the indices of a palette, which makes them visible."""
    if mask.dtype == bool:
        return Image.fromarray(mask).convert("L")
    picture = Image.fromarray(mask if mask.dtype == np.uint8 else mask.astype(np.uint16))
    if picture.mode == "L":
        picture.putpalette(_PALETTE.tobytes())
    return picture


def has_class_palette(raster: Raster) -> bool:
    """Return whether ``raster`` has the palette that ``mask_picture`` writes, whose indices are class numbers."""
    return raster.palette is not None and np.array_equal(raster.palette[: len(_PALETTE), :3], _PALETTE)


def overlay(image: np.ndarray, mask: np.ndarray | None, side: int = 1600) -> Image.Image:
    """The mask, tinted and outlined, on an image shrunk to at most ``side`` pixels."""
    picture = Image.fromarray(image)
    picture.thumbnail((side, side))
    if mask is None:
        return picture
    colours = mask if mask.ndim == 3 else _PALETTE[mask.astype(np.uint8)]
    tint = np.asarray(Image.fromarray(colours).resize(picture.size, Image.Resampling.NEAREST))
    around = np.pad(tint, ((1, 1), (1, 1), (0, 0)), "edge")
    edge = ((around[2:, 1:-1] != around[:-2, 1:-1]) | (around[1:-1, 2:] != around[1:-1, :-2])).any(2)
    opacity = np.where(edge, 255, 100).astype(np.uint8) * tint.any(2)
    return Image.composite(Image.fromarray(tint), picture, Image.fromarray(opacity))
