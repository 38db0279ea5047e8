"""3×3 convolution with a quarter of the products or fewer (Lavin and Gray, 2016).

An m×m tile of the output is A[(GgGᵀ) ⊙ (BdBᵀ)]Aᵀ, for the kernel g and the (m + 2)×(m + 2) input d under it. Summed
over channels, that is (m + 2)² matrix products for all tiles together. Rounding is about 1e-5 of the largest output.
"""

from collections.abc import Iterator
from functools import cache, lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fsslab.products import onednn_is_quicker, quick_products

_POINTS = 0, 1, -1, 0.5, -2, 2, -0.5
_CHUNK = 200
"""Tiles taken together: enough to repay reading the kernel, and few enough to stay in the processor's cache."""


class Chunk(NamedTuple):
    """Whole rows of tiles. Their cells are numbered by place in the tile, and then by tile.

    Attributes:
        sources: The pixel under each input cell, and ``padding``, the cells beyond the image.
        pixels: The run of pixels that the outputs fill, and ``cells``, the output cell of each.
    """

    sources: Tensor
    padding: Tensor
    pixels: slice
    cells: Tensor


class Tiling(NamedTuple):
    """Of channels-last images, each of which is ``gap`` images whose rows take turns."""

    images: int
    height: int
    width: int
    gap: int

    @classmethod
    def of(cls, x: Tensor, gap: int = 1) -> "Tiling":
        return cls(len(x), x.shape[2] // gap, x.shape[3], gap)

    @property
    def side(self) -> int:
        """The m with the fewest products. Where those are cheap, reading the kernel costs as much as 50 tiles."""
        return min(range(3, 7), key=lambda m: (m + 2) ** 2 * (self.count(m) + 50 * onednn_is_quicker()))

    def count(self, side: int) -> int:
        return self.images * self.gap * -(-self.height // side) * -(-self.width // side)

    @quick_products()
    def kernel(self, weight: Tensor) -> Tensor:
        """GgGᵀ: (outputs, inputs, 3, 3) to ((m + 2)², outputs, inputs)."""
        return _mixed(_squared(_matrices(self.side)[1]), weight.flatten(2).movedim(2, 0))

    @quick_products()
    def convolve(self, x: Tensor, kernel: Tensor, bias: Tensor | None = None, *, adjoint: bool = False) -> Tensor:
        """Its ``adjoint``, which is the input's gradient, is the same convolution of tiles turned by 180°."""
        a, kernel = _matrices(self.side)[0], kernel if adjoint else kernel.mT
        y = x.new_empty(x[:, 0].numel(), kernel.shape[2])
        for tiles, chunk in self._transformed(x, adjoint):
            products = tiles @ kernel
            if bias is not None:
                products[self.side + 3] += bias  # A takes the point (1, 1) to every output
            outputs = _both_sides(a.flip(0) if adjoint else a, products).flatten(0, 1)
            torch.index_select(outputs, 0, chunk.cells, out=y[chunk.pixels])
        return y.view(len(x), *x.shape[2:], -1).movedim(3, 1).detach()

    @quick_products()
    def weight_gradient(self, x: Tensor, gradient: Tensor) -> Tensor:
        a, g, _ = _matrices(self.side)
        rows, total = _rows(gradient), None
        for tiles, chunk in self._transformed(x, turned=False):
            back = _both_sides(F.pad(a.mT, (1, 1)), _tiles(rows, chunk, self.side)).mT
            total = back @ tiles if total is None else total.baddbmm_(back, tiles)
        assert total is not None
        return _mixed(_squared(g).mT, total).movedim(0, 2).unflatten(2, (3, 3))

    def _transformed(self, x: Tensor, turned: bool) -> Iterator[tuple[Tensor, Chunk]]:
        """For each chunk, BdBᵀ as ((m + 2)², tiles, channels)."""
        rows, b = _rows(x), _matrices(self.side)[2]
        for chunk in _chunks(self, self.side):
            yield _both_sides(b.flip(1) if turned else b, _tiles(rows, chunk, self.side)), chunk


def _rows(x: Tensor) -> Tensor:
    return x.movedim(1, 3).contiguous().flatten(0, 2)


def _tiles(rows: Tensor, chunk: Chunk, side: int) -> Tensor:
    cells = rows.index_select(0, chunk.sources).index_fill_(0, chunk.padding, 0)
    return cells.view((side + 2) ** 2, -1, rows.shape[1])


def _both_sides(matrix: Tensor, tiles: Tensor) -> Tensor:
    """MtMᵀ, for tiles whose cells lie along the first axis. Where products are cheap, one pass beats two small ones."""
    if onednn_is_quicker():
        return _mixed(_squared(matrix), tiles)
    outputs, inputs = matrix.shape
    half = (matrix @ tiles.view(inputs, -1)).view(outputs, inputs, -1)
    return (matrix.expand(outputs, -1, -1) @ half).view(outputs**2, *tiles.shape[1:])


def _mixed(matrix: Tensor, planes: Tensor) -> Tensor:
    """``matrix`` applied along the first of three axes. MKL takes it row by row: whole planes thrash its cache."""
    if onednn_is_quicker():
        return (matrix @ planes.contiguous().flatten(1)).view(-1, *planes.shape[1:])
    return (matrix.expand(planes.shape[1], -1, -1) @ planes.movedim(0, 1)).movedim(1, 0)


def _squared(matrix: Tensor) -> Tensor:
    return torch.kron(matrix.contiguous(), matrix.contiguous())


@cache
def _matrices(side: int) -> tuple[Tensor, Tensor, Tensor]:
    """A, G and B, from evaluating polynomials at ``side + 1`` points and at infinity, and interpolating back."""
    points = torch.tensor(_POINTS[: side + 1], dtype=torch.float64)[:, None]
    a, g, b = (torch.cat([points ** torch.arange(n), torch.eye(n)[-1:]]) for n in (side, 3, side + 2))
    return a.mT.contiguous().float(), g.float(), b.inverse().mT.contiguous().float()


@lru_cache(maxsize=64)
def _chunks(tiling: Tiling, side: int) -> list[Chunk]:
    images, height, width, gap = tiling
    planes = torch.arange(images * height * gap * width).view(images, height, gap, width)
    padded = F.pad(planes, (1, 1 + -width % side, 0, 0, 1, 1 + -height % side), value=-1)
    strips, chunks = padded.unfold(1, side + 2, side).unfold(3, side + 2, side).flatten(0, 1), []
    for part in strips.tensor_split(min(-(-tiling.count(side) // _CHUNK), len(strips))):
        tiles = part.flatten(0, 2).movedim(0, 2)
        sources, (pixels, cells) = tiles.flatten(), tiles[1:-1, 1:-1].flatten().sort()
        run = slice(int(pixels[pixels >= 0][0]), int(pixels[-1]) + 1)
        chunks.append(Chunk(sources.clamp(min=0), (sources < 0).nonzero()[:, 0], run, cells[pixels >= 0]))
    return chunks
