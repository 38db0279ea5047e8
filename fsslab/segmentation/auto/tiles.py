"""Seeing a large image in overlapping tiles."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fsslab.data.images import Size, resize_image
from fsslab.runtime import upload

MOST_ZOOM = 12
_THINNEST, _OVERLAP = 2.0, 0.25

Window = tuple[slice, slice]


@dataclass(frozen=True)
class Tiling:
    """A canvas of ``zoom`` tiles down and across, in whole patches. A tile is ``cells`` patches of ``patch`` pixels."""

    zoom: tuple[float, float]
    cells: int
    patch: int

    @property
    def grid(self) -> Size:
        down, across = (round(min(max(zoom, 1), MOST_ZOOM) * self.cells) for zoom in self.zoom)
        return down, across

    @property
    def size(self) -> Size:
        return self.grid[0] * self.patch, self.grid[1] * self.patch

    @property
    def patch_count(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def tile_count(self) -> int:
        return len(list(self.windows(pixels=False)))

    def windows(self, *, pixels: bool) -> Iterator[Window]:
        """Of the canvas, or of its grid of patches."""
        rows, columns = (_compute_spans(length, self.cells, self.patch if pixels else 1) for length in self.grid)
        return product(rows, columns)

    def crop_central_tile(self, pixels: np.ndarray) -> np.ndarray:
        """Return the tile at the centre of an image's canvas, without resizing the whole image."""
        spans = zip(pixels.shape, np.divide(self.cells, self.grid), strict=False)
        window = tuple(slice(round(n * (1 - fraction) / 2), round(n * (1 + fraction) / 2)) for n, fraction in spans)
        return resize_image(pixels[window], (self.cells * self.patch,) * 2)

    def stitch(self, tiles: Iterable[Tensor], *, pixels: bool) -> Tensor:
        """Blend (..., h, w) tiles into one map, with weights that decrease towards each tile's edges."""
        strips = list(self.stitch_strips(tiles, pixels=pixels))
        return torch.cat(strips, dim=-2) if len(strips) > 1 else strips[0]

    def stitch_strips(self, tiles: Iterable[Tensor], *, pixels: bool) -> Iterator[Tensor]:
        """Yield the result of ``stitch`` as consecutive (..., rows, width) strips, one for each row of tiles."""
        rows, columns = (_compute_spans(length, self.cells, self.patch if pixels else 1) for length in self.grid)
        tiles = iter(tiles)
        total = weight = torch.empty(0)
        for row, next_start in zip(rows, [*(row.start for row in rows[1:]), rows[-1].stop], strict=True):
            for column in columns:
                tile = next(tiles)
                if not len(total):
                    weight = tile.new_zeros(tile.shape[-2], columns[-1].stop)
                    total = tile.new_zeros(*tile.shape[:-2], *weight.shape)
                ramp = torch.arange(1, tile.shape[-1] + 1, dtype=tile.dtype, device=tile.device)
                ramp = torch.minimum(ramp, ramp.flip(0))
                fade = torch.outer(ramp, ramp)
                total[..., column] += tile * fade
                weight[:, column] += fade
            row_count = next_start - row.start
            yield total[..., :row_count, :].div_(weight[:row_count])
            if row is not rows[-1]:
                total, weight = (F.pad(part[..., row_count:, :], (0, 0, 0, row_count)) for part in (total, weight))


def resize_strips(strips: Iterable[Tensor], source_height: int, size: Size, max_element_count: int) -> Iterator[Tensor]:
    """Resize a map bilinearly to ``size``, without holding all of it.

    Args:
        strips: Consecutive (channels, rows, width) strips of the map.
        source_height: Their total number of rows.
        size: The height and width of the result.
        max_element_count: The limit on the size of each (channels, rows, size[1]) strip that is yielded.
    """
    positions = ((np.arange(size[0]) + 0.5) * source_height / size[0] - 0.5).clip(0, source_height - 1)
    buffer = None
    source_stop = start = 0
    for strip in strips:
        buffer = strip if buffer is None else torch.cat([buffer[:, -1:], strip], dim=1)
        source_stop += strip.shape[1]
        stop = int(np.searchsorted(positions, source_stop - 1, side="right"))
        step = max(max_element_count // (len(buffer) * max(size[1], buffer.shape[2])), 1)
        for first in range(start, stop, step):
            offsets = positions[first : min(first + step, stop)] - (source_stop - buffer.shape[1])
            rows = upload(torch.from_numpy(offsets).float(), buffer.device)
            blended = buffer[:, rows.long()].lerp_(buffer[:, rows.ceil().long()], rows.frac()[:, None])
            yield F.interpolate(blended[None], (len(rows), size[1]), mode="bilinear")[0]
        start = stop


@cache
def _compute_spans(length: int, tile_length: int, scale: int) -> tuple[slice, ...]:
    """Return evenly spaced, overlapping slices that cover ``length`` patches, with bounds multiplied by ``scale``."""
    stride = tile_length * (1 - _OVERLAP)
    starts = np.linspace(0, length - tile_length, int(np.ceil((length - tile_length) / stride)) + 1)
    return tuple(slice(round(start) * scale, (round(start) + tile_length) * scale) for start in starts)


def detail_zoom(masks: Sequence[np.ndarray], side: int) -> float:
    """How many tiles a side keep thin structures two pixels wide. It is 1 unless shrinking would lose them."""
    zooms = []
    for mask in masks:
        outline = np.count_nonzero(mask[1:] != mask[:-1]) + np.count_nonzero(mask[:, 1:] != mask[:, :-1])
        native = mask.size**0.5 / side
        thickness = 2 * int(np.count_nonzero(mask)) / max(int(outline), 1) / native
        zooms.append(min(native, _THINNEST / thickness, MOST_ZOOM))
    zoom = float(np.median(zooms))
    return zoom if zoom >= 1.5 else 1.0
