"""ISIC 2018 task 1 (Codella et al., 2019; Tschandl et al., 2018): skin lesions in three classes."""

from pathlib import Path

from fsslab.data.dataset import Item
from fsslab.data.listing import image_files, subfolders
from fsslab.data.segmentation.dataset import PairedFiles
from fsslab.data.segmentation.pairing import by_stem, match
from fsslab.data.tables import folded, read_table
from fsslab.errors import InputError
from fsslab.storage import PathLike

_IMAGES, _MASKS = "ISIC2018_Task1-2_Training_Input", "ISIC2018_Task1_Training_GroundTruth"
_NO_TABLE = (
    "There is no class table, so all lesions form one class, which raises the score. Get data/isic/class_id.csv "
    "from github.com/slei109/PATNet (`fsslab data download isic` does), and put it here or pass `class_table=`."
)


class ISIC(PairedFiles):
    """Classes come from ``class_table`` (by default ``class_id.csv`` in ``root``), else from PATNet's subfolders."""

    def __init__(self, root: Path, *, class_table: PathLike | None = None) -> None:
        if not (root / _MASKS).is_dir():
            raise InputError(f"{root} has the ISIC images but no masks. Unpack {_MASKS}.zip beside them.")
        class_images = {name: _index_images(root / _IMAGES / name) | _index_images(root / name) for name in "123"}
        images = _index_with_subdirectories(root / _IMAGES)
        for directory_images in class_images.values():
            images |= directory_images
        named, left_out = match(images, _index_with_subdirectories(root / _MASKS, "_segmentation"), root)
        table = Path(class_table or root / "class_id.csv")
        has_table = class_table or table.exists()
        labels = _read_classes(table, set(named)) if has_table else _get_directory_classes(class_images)
        notes = [] if labels else [_NO_TABLE]
        labels = labels or dict.fromkeys(named, "lesion")
        super().__init__(
            "isic",
            {Item(labels[name], name): pair for name, pair in named.items() if name in labels},
            left_out=left_out | {"no class": [name for name in named if name not in labels]},
            off_protocol=notes,
            benchmark=(None, 2594),
        )

    @staticmethod
    def recognises(root: Path) -> bool:
        return (root / _IMAGES).is_dir()


def _index_images(directory: Path, suffix: str = "") -> dict[str, Path]:
    return by_stem(image_files(directory), suffix) if directory.is_dir() else {}


def _index_with_subdirectories(directory: Path, suffix: str = "") -> dict[str, Path]:
    """Index images by their ISIC identifier, which denotes the same image in every directory."""
    directories = [directory, *subfolders(directory)]
    return {name: path for source in directories for name, path in _index_images(source, suffix).items()}


def _get_directory_classes(class_images: dict[str, dict[str, Path]]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for label, images in class_images.items():
        for name, path in images.items():
            if labels.setdefault(name, label) != label:
                raise InputError(
                    f"{path} is also in the class directory {labels[name]}. Remove one copy, or pass `class_table`."
                )
    return labels


def _read_classes(table: Path, images: set[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for row in read_table(table, "id", "class"):
        name, label = folded(row["id"]).removesuffix(".jpg").upper(), folded(row["class"]).replace(" ", "_")
        if labels.setdefault(name, label) != label:
            raise InputError(f"{table} gives {name} two classes, {labels[name]} and {label}. Keep one.")
    if not images & labels.keys():
        raise InputError(f"{table} names none of the images, such as {min(images)}. Check its ID column.")
    return labels
