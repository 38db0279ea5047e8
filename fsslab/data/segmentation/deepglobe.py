"""DeepGlobe land cover (Demir et al., 2018), as whole scenes or as PATNet's tiles."""

import re
from collections.abc import Callable, Hashable, Iterable
from itertools import product
from pathlib import Path

import numpy as np

from fsslab.data.dataset import Item
from fsslab.data.duplicates import read_trailer
from fsslab.data.images import read_image
from fsslab.data.listing import image_files
from fsslab.data.segmentation.dataset import PairedFiles, SegmentationDataset, by_class, require_same_shape
from fsslab.data.segmentation.pairing import by_stem, match, survey
from fsslab.storage.memory_cache import BoundedCache

COLOURS = {
    "agriculture": 0b110,
    "urban": 0b011,
    "rangeland": 0b101,
    "forest": 0b010,
    "water": 0b001,
    "barren": 0b111,
}
"""Red, green and blue as one bit each, in the order of PATNet's folders 1-6. Black is unknown."""
GRID, LEAST_SHARE = 6, 0.048
_BENCHMARK = None, 9175


class DeepglobeScenes(SegmentationDataset):
    """Cuts each scene into 6×6 tiles, named ``<scene>_r<row>_c<column>``, as it is read.

    A tile is kept if it has two colours or more, black included, and each covers over 4.8% of it.
    On the full download that gives 9,175 tiles; the 5,666 of PATNet's paper have never been reproduced.
    """

    def __init__(self, root: Path) -> None:
        files = image_files(root)
        images, masks = (by_stem((f for f in files if f.stem.endswith(end)), end) for end in ("_sat", "_mask"))
        self._scenes, left_out = match(images, masks, root)
        self._decoded: BoundedCache[np.ndarray] = BoundedCache(0.25)
        surveyed = survey("deepglobe", [mask for _, mask in self._scenes.values()], _tile_classes)
        tiles = {
            f"{scene}_r{row}_c{column}": labels
            for scene, grid in zip(self._scenes, surveyed, strict=True)
            for (row, column), labels in zip(product(range(GRID), repeat=2), grid, strict=True)
        }
        left_out["tile of one colour, or with a colour under 4.8%"] = [n for n, labels in tiles.items() if not labels]
        classes = by_class(Item(label, name) for name, labels in tiles.items() for label in labels)
        super().__init__("deepglobe", classes, left_out=left_out, benchmark=_BENCHMARK)

    @staticmethod
    def recognises(root: Path) -> bool:
        return any(root.glob("*_sat.*")) and any(root.glob("*_mask.*"))

    def image(self, item: Item) -> np.ndarray:
        return self._tile(item)[0].copy()

    def mask(self, item: Item) -> np.ndarray:
        return (self._tile(item)[1] == COLOURS[item.label]).astype(np.uint8)

    def get_signature(self, item: Item) -> Hashable:
        scene, row, column = item.name.rsplit("_", 2)
        return read_trailer(self._scenes[scene][0]), row, column

    def files(self) -> Iterable[Path]:
        return [file for pair in self._scenes.values() for file in pair]

    def _tile(self, item: Item) -> tuple[np.ndarray, np.ndarray]:
        scene, row, column = item.name.rsplit("_", 2)
        image_file, mask_file = self._scenes[scene]
        image, colours = self._read(image_file, read_image), self._read(mask_file, _read_colours)
        require_same_shape(image, colours, str(mask_file))
        return _cut(image, int(row[1:]), int(column[1:])), _cut(colours, int(row[1:]), int(column[1:]))

    def _read(self, file: Path, read: Callable[[Path], np.ndarray]) -> np.ndarray:
        known = self._decoded.get(file)
        return self._decoded.put(file, read(file)) if known is None else known


class DeepglobeTiles(PairedFiles):
    """``<1..6>/test/origin/<tile>.jpg`` with ``<1..6>/test/groundtruth/<tile>.png``."""

    def __init__(self, root: Path) -> None:
        folders = {label: root / str(number) / "test" for number, label in enumerate(COLOURS, start=1)}
        # PATNet's script leaves `_sat_` in a tile's name and `_mask_` in its mask's.
        images, masks = (
            {
                f"{label}/{re.sub('_(sat|mask)_', '_', stem)}": file
                for label, folder in folders.items()
                if (folder / part).is_dir()
                for stem, file in by_stem(image_files(folder / part)).items()
            }
            for part in ("origin", "groundtruth")
        )
        named, left_out = match(images, masks, root)
        pairs = {Item(*name.split("/")): pair for name, pair in named.items()}
        super().__init__("deepglobe", pairs, left_out=left_out, benchmark=_BENCHMARK)

    @staticmethod
    def recognises(root: Path) -> bool:
        return any(root.glob("[1-6]/test/origin"))


def _read_colours(path: Path) -> np.ndarray:
    bits = read_image(path) >> 7
    return bits[..., 0] << 2 | bits[..., 1] << 1 | bits[..., 2]


def _cut(scene: np.ndarray, row: int, column: int) -> np.ndarray:
    height, width = scene.shape[:2]
    return scene[
        row * height // GRID : (row + 1) * height // GRID,
        column * width // GRID : (column + 1) * width // GRID,
    ]


def _tile_classes(path: Path) -> list[list[str]]:
    """For each tile, row by row, its classes; none if the tile is dropped."""
    colours, classes = _read_colours(path), []
    for row, column in product(range(GRID), repeat=2):
        tile = _cut(colours, row, column)
        shares = np.bincount(tile.ravel(), minlength=8) / tile.size
        kept = np.count_nonzero(shares) > 1 and shares[shares > 0].min() > LEAST_SHARE
        classes.append([label for label, colour in COLOURS.items() if kept and shares[colour]])
    return classes
