"""FSS-1000 (Li et al., 2020): ``<class>/<n>.jpg`` beside ``<n>.png``."""

from itertools import combinations
from pathlib import Path

import numpy as np

from fsslab.data.dataset import Item
from fsslab.data.listing import image_files, subfolders
from fsslab.data.masks import read_mask, resize_mask
from fsslab.data.segmentation.dataset import PairedFiles, by_class
from fsslab.data.segmentation.pairing import by_stem, match, survey
from fsslab.data.split_names import detect_splits
from fsslab.data.tables import folded, read_names
from fsslab.errors import InputError
from fsslab.storage import PathLike

_LISTS = {"train": ("trn.txt", "train.txt"), "val": ("val.txt",), "test": ("test.txt", "fss_test_set.txt")}
_NUMBERS = {str(number) for number in range(1, 11)}
_NO_LISTS = (
    "The class lists were not found, so all classes are used. Get data/splits/fss from github.com/slei109/PATNet "
    "(`fsslab data download fss` does), and put its files in a `splits` folder here or pass `splits=`."
)


class FSS1000(PairedFiles):
    """``splits`` is the folder of the class lists. By default they are looked for in and above ``root``.

    The download has a few masks of another size than their images, which are stretched as the benchmark
    stretches them, and a photograph in place of a mask, which is left out.
    """

    def __init__(self, root: Path, *, splits: PathLike | None = None) -> None:
        files = {folder.name: image_files(folder) for folder in subfolders(root)}
        images, masks = (
            {
                f"{label}/{stem}": file
                for label, found in files.items()
                for stem, file in by_stem(f for f in found if f.suffix.lower() == suffix).items()
            }
            for suffix in (".jpg", ".png")
        )
        named, left_out = match(images, masks, root)
        usable = dict(zip(named, survey("fss", [mask for _, mask in named.values()], _is_mask), strict=True))
        left_out["mask that is empty, or no mask"] = [name for name in named if not usable[name]]
        pairs = {Item(name.partition("/")[0], name): pair for name, pair in named.items() if usable[name]}
        lists = _class_lists(root, splits, set(files))
        notes = _remove_shared_classes(lists) if lists else [_NO_LISTS]
        super().__init__(
            "fss",
            pairs,
            splits={split: by_class(i for i in pairs if i.label in labels) for split, labels in lists.items()},
            left_out=left_out,
            off_protocol=notes,
            benchmark=("test", 2400),
            exhaustive=True,
        )

    def mask(self, item: Item) -> np.ndarray:
        height, width, _ = self.image(item).shape
        return resize_mask(super().mask(item), (height, width))

    @staticmethod
    def recognises(root: Path) -> bool:
        """Return whether ``root`` is no split and has class directories of JPEG and PNG pairs numbered 1 to 10."""
        directories = subfolders(root)
        if not any(map(_has_numbered_pairs, directories[:3])):
            return False
        return not detect_splits([root.name]) and not detect_splits([path.name for path in directories])


def _has_numbered_pairs(directory: Path) -> bool:
    if not any((directory / f"{number}.png").exists() for number in _NUMBERS):
        return False
    image_stems, mask_stems = ({path.stem for path in image_files(directory, [suffix])} for suffix in (".jpg", ".png"))
    paired_stems = image_stems & mask_stems
    return bool(paired_stems) and paired_stems <= _NUMBERS


def _remove_shared_classes(lists: dict[str, set[str]]) -> list[str]:
    """Keep each class of ``lists`` only in the last of train, val and test that has it. Return notes on the changes."""
    notes = []
    for earlier, later in combinations(lists, 2):
        if shared := sorted(lists[earlier] & lists[later]):
            lists[earlier].difference_update(shared)
            notes.append(f"Listed in several splits, so in {later} and not in {earlier}: {', '.join(shared)}.")
    return notes


def _is_mask(file: Path) -> bool:
    try:
        return bool(read_mask(file, foreground="white").any())
    except InputError:
        return False


def _normalise_label(label: str) -> str:
    return folded(label).replace(" ", "_")


def _class_lists(root: Path, given: PathLike | None, present: set[str]) -> dict[str, set[str]]:
    near = [above / part for above in (root, *root.parents[:2]) for part in ("splits/fss", "splits", "")]
    for folder in [Path(given), Path(given) / "fss"] if given else near:
        files = {split: folder / name for split, names in _LISTS.items() for name in names if (folder / name).exists()}
        listed = {split: set(map(_normalise_label, read_names(file))) for split, file in files.items()}
        lists = {
            split: {label for label in present if _normalise_label(label) in names} for split, names in listed.items()
        }
        if any(lists.values()):
            return lists
    if given:
        raise InputError(f"{given} holds no list of these classes. Give the folder with trn.txt, val.txt and test.txt.")
    return {}
