"""The size and orientation of the coordinate system that an annotation file uses."""

from contextlib import nullcontext
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from fsslab.data.images import Size, read_image
from fsslab.storage import Record

_AXIS_SWAPS = {
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""The EXIF orientations that exchange height and width."""


def get_declared_size(record: Record, height_key: str, width_key: str) -> Size | None:
    """Return the (height, width) in ``record``, or None if either is absent, null or zero."""
    height = int(record.get(height_key) or 0)
    width = int(record.get(width_key) or 0)
    return (height, width) if height > 0 and width > 0 else None


def read_image_size(image: Path | Image.Image) -> Size:
    height, width, _ = read_image(image).shape
    return height, width


def align_with_image(mask: np.ndarray, image: Path | Image.Image) -> np.ndarray:
    """Apply the EXIF rotation of ``image`` to a (height, width) ``mask`` that has the shape of the unrotated pixels."""
    try:
        with Image.open(image) if isinstance(image, Path) else nullcontext(image) as opened:
            is_unrotated = opened.size[::-1] == mask.shape != opened.size
            transpose = _AXIS_SWAPS.get(opened.getexif().get(ExifTags.Base.Orientation, 1))
    except (OSError, SyntaxError, ValueError):  # `read_image` reports an unreadable file
        return mask
    if transpose is None or not is_unrotated or read_image_size(image) == mask.shape:
        return mask
    return np.array(Image.fromarray(mask).transpose(transpose))
