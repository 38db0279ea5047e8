"""PASCAL VOC 2012 (Everingham et al., 2010), with the SDS masks (Hariharan et al., 2011) if present."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from fsslab.data.dataset import Item
from fsslab.data.images import read_image
from fsslab.data.listing import image_files
from fsslab.data.masks import VOID
from fsslab.data.raster import read_raster
from fsslab.data.segmentation.dataset import SegmentationDataset, by_class
from fsslab.data.segmentation.pairing import by_stem, match, survey
from fsslab.data.tables import folded, read_names
from fsslab.errors import InputError, require_choice
from fsslab.storage import PathLike

CLASSES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable",
    "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor",
)  # fmt: skip
_SDS_FOLDER = "benchmark_RELEASE/dataset/cls"


class PascalVOC(SegmentationDataset):
    """``val`` is VOC's own validation list, and ``train`` every other image with a mask.

    Args:
        fold: PASCAL-5ⁱ's fold, 0-3. ``train`` then has the other folds' 15 classes, and the rest its five.
        sds: The SDS download's ``cls`` folder, or False for VOC's own masks alone. By default it is looked
            for beside VOC, and ``SegmentationClassAug`` is preferred to both.
    """

    def __init__(self, root: Path, *, fold: int | None = None, sds: PathLike | bool = True) -> None:
        require_choice("fold", fold, (0, 1, 2, 3, None))
        extra, masks = _find_masks(root, sds)
        self._pairs, left_out = match(by_stem(image_files(root / "JPEGImages")), masks, root)
        shown = survey("voc", [mask for _, mask in self._pairs.values()], _classes_in)
        items = [Item(label, name) for name, labels in zip(self._pairs, shown, strict=True) for label in labels]
        left_out["no object"] = [name for name, labels in zip(self._pairs, shown, strict=True) if not labels]

        scored = CLASSES if fold is None else CLASSES[5 * fold : 5 * fold + 5]
        notes = [] if extra else ["The benchmark trains with the SDS masks too; these are VOC's own alone."]
        listed = root / "ImageSets/Segmentation/val.txt"
        if not listed.exists():
            notes.append(f"There is no {listed.relative_to(root)}, from the VOC devkit: every image is for training.")
        names = {name.removesuffix(".jpg") for name in read_names(listed)} if listed.exists() else set()
        validation = {name for name in self._pairs if folded(name) in names}
        if names and not validation:
            notes.append(f"{listed.relative_to(root)} names none of these images: every image is for training.")
        test_path = listed.with_name("test.txt")
        test_names = {name.removesuffix(".jpg") for name in read_names(test_path)} if test_path.exists() else set()
        test = {name for name in self._pairs if folded(name) in test_names} if test_names else set()
        held_out = validation | test
        splits = {
            "train": by_class(i for i in items if i.name not in held_out and (fold is None or i.label not in scored)),
            "val": by_class(i for i in items if i.name in validation and i.label in scored),
            "test": by_class(i for i in items if i.name in test and i.label in scored),
        }
        classes = by_class(item for item in items if item.label in scored)
        super().__init__("voc", classes, splits=splits, left_out=left_out, off_protocol=notes, exhaustive=True)

    @staticmethod
    def recognises(root: Path) -> bool:
        return (root / "JPEGImages").is_dir() and any([*root.glob("SegmentationClass*"), *root.glob("ImageSets")])

    def image(self, item: Item) -> np.ndarray:
        return read_image(self._pairs[item.name][0])

    def get_image_path(self, item: Item) -> Path:
        return self._pairs[item.name][0]

    def mask(self, item: Item) -> np.ndarray:
        indices = _read_indices(self._pairs[item.name][1])
        return np.where(indices == VOID, VOID, indices == CLASSES.index(item.label) + 1).astype(np.uint8)

    def files(self) -> Iterable[Path]:
        return [file for item in self.items() for file in self._pairs[item.name]]


def _find_masks(root: Path, sds: PathLike | bool) -> tuple[bool, dict[str, Path]]:
    """Whether SDS masks are among them, and each image's mask."""

    def pictures(folder: Path) -> dict[str, Path]:
        return by_stem(image_files(folder)) if folder.is_dir() else {}

    own = pictures(root / "SegmentationClass")
    if sds is False:
        return False, own
    if sds is True and (converted := pictures(root / "SegmentationClassAug")):
        return True, own | converted
    near = [folder / _SDS_FOLDER for folder in (root, root.parent, root.parent.parent)]
    for folder in near if isinstance(sds, bool) else [Path(sds), Path(sds) / _SDS_FOLDER]:
        if matrices := by_stem(folder.glob("[!.]*.mat")):
            return True, matrices | own
    if sds is not True:
        raise InputError(f"{sds} holds no SDS masks. Give the download's {_SDS_FOLDER} folder.")
    return False, own


def _read_indices(path: Path) -> np.ndarray:
    if path.suffix == ".mat":
        from scipy.io.matlab import MatReadError, loadmat

        try:
            return loadmat(path, simplify_cells=True)["GTcls"]["Segmentation"]
        except (MatReadError, OSError, ValueError, LookupError) as error:
            raise InputError(f"{path} is no SDS class mask ({error}). Download it again.") from error
    indices = read_raster(path).samples
    if indices.shape[2] != 1 or ((indices > len(CLASSES)) & (indices != VOID)).any():
        raise InputError(f"{path} does not hold VOC's class indices (0-20 and 255). Use the original palette PNG.")
    return indices[..., 0]


def _classes_in(path: Path) -> list[str]:
    areas = np.bincount(_read_indices(path).ravel(), minlength=len(CLASSES) + 1)
    return [label for label, area in zip(CLASSES, areas[1:], strict=False) if area]
