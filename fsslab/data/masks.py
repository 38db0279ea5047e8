"""Reading masks as label maps."""

from collections.abc import Sequence

import numpy as np

from fsslab.data.images import Picture, Size
from fsslab.data.mask_encoding import VOID, Foreground, infer_encoding
from fsslab.data.mask_plane import read_mask_plane
from fsslab.data.mask_summary import summarise_plane


class LabelMaps(list[np.ndarray]):
    """(height, width) uint8 labels from 0, the background.

    Attributes:
        values: The mask value of each label, or False and True if there is one class.
        ignored: For each map, where its mask has the ignore index. The label there is 0.
    """

    values: np.ndarray
    ignored: list[np.ndarray]


def read_mask(picture: Picture, *, foreground: Foreground = None) -> np.ndarray:
    """Read a mask of one class as a (height, width) bool array.

    Args:
        picture: A path, a Pillow image or a (height, width[, channels]) array.
        foreground: The object's value or RGB colour; ``"white"`` or ``"black"``; ``"interior"`` for whatever differs
            from most of the border; or ``"nonzero"``. By default it is the one value besides 0 and the ignore index.
    """
    return read_label_maps([picture], foreground, is_binary=True)[0].view(bool)


def read_label_maps(sources: Sequence[Picture], foreground: Foreground = None, *, is_binary: bool = False) -> LabelMaps:
    """Read masks that belong together, with one encoding. If ``is_binary``, several classes raise ``InputError``."""
    planes = [read_mask_plane(source, f"Mask {index}") for index, source in enumerate(sources)]
    summaries = [
        summarise_plane(plane, isinstance(source, np.ndarray)) for plane, source in zip(planes, sources, strict=True)
    ]
    encoding = infer_encoding(summaries, foreground, is_binary=is_binary)
    maps = LabelMaps(decoder.decode(plane) for decoder, plane in zip(encoding.decoders, planes, strict=True))
    maps.ignored = [labels == VOID for labels in maps]
    for labels, is_ignored in zip(maps, maps.ignored, strict=True):
        labels[is_ignored] = 0
    maps.values = np.array([False, True])
    if len(encoding.classes) > 1:
        values = np.array(np.broadcast_arrays((0,), *encoding.classes)).squeeze()
        maps.values = values.astype(np.uint8) if np.isin(values, range(256)).all() else values
    return maps


def resize_mask(mask: np.ndarray, size: Size) -> np.ndarray:
    """Nearest neighbour as the benchmark does it, except that a tiny object never vanishes."""
    if mask.shape == size:
        return mask
    rows, columns = (np.arange(new) * old // new for old, new in zip(mask.shape, size, strict=True))
    resized = mask[rows][:, columns]
    if not (resized == 1).any():
        rows, columns = np.nonzero(mask == 1)
        resized[rows * size[0] // mask.shape[0], columns * size[1] // mask.shape[1]] = 1
    return resized
