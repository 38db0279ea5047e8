"""Folders of class folders: the user's own, and the downloads that have this form."""

from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from fsslab.data.classification.assembly import Found
from fsslab.data.classification.dataset import ClassificationDataset
from fsslab.data.classification.domains import DOMAINS
from fsslab.data.classification.names import Names
from fsslab.data.classification.sampler import Hierarchy
from fsslab.data.classification.sources import Files, by_label
from fsslab.data.dataset import SPLITS, split_name
from fsslab.data.duplicates import is_jpeg_only
from fsslab.data.listing import (
    IMAGE_WORD,
    MASK_WORD,
    image_files,
    is_image_name,
    list_unused_files,
    subfolders,
    walk_files,
)
from fsslab.data.split_names import detect_splits

OMNIGLOT_VALIDATION = {"Alphabet_of_the_Magi", "Tagalog"} | {
    f"{alphabet}_(Canadian_Aboriginal_Syllabics)" for alphabet in ("Blackfoot", "Inuktitut", "Ojibwe")
}
OMNIGLOT_FOLDERS = {"images_background": "train", "images_evaluation": "test"}
EMPTY = "folders without images"


def holds_classes(root: Path) -> bool:
    """Whether the subfolders are classes, rather than data sets, splits, or images and their masks."""
    folders = subfolders(root)
    names = [folder.name.lower() for folder in folders]
    plain = [name for name in names if not MASK_WORD.search(name)]
    # Among many classes, two such words are a coincidence.
    if len(plain) < len(names) <= 6 and any(map(IMAGE_WORD.search, plain)):
        return False
    filled, paired = [], True
    for folder in folders:
        if files := image_files(folder):
            filled.append(folder.name)
            paired &= 2 * len({file.stem for file in files}) == len(files)  # 1.jpg beside its mask 1.png
        elif _holds_images(folder):
            return False
    return len(filled) > 1 and not paired and len(set(map(split_name, filled)).intersection(SPLITS)) < 2


def holds_splits(root: Path) -> bool:
    """Return whether the subdirectories of ``root`` are splits, of which at least one has class directories."""
    return any(holds_classes(root / name) for name, split in _find_splits(root).items() if split in SPLITS)


def holds_alphabets(root: Path) -> bool:
    return any(image_files(character) for part in subfolders(root) for character in subfolders(part))


def scan(folders: Mapping[str, Path], skip: Collection[str] = ()) -> Found:
    """The classes in these folders, less the files named in ``skip``."""
    classes, empty, skipped = {}, [], []
    for label, folder in folders.items():
        names = [file.name for file in image_files(folder)]
        skipped += [name for name in names if name in skip]
        if kept := Names(name for name in names if name not in skip):
            classes[label] = kept
        elif folder.name != "splits":
            empty.append(label)
    return Found(classes, Files(folders), left_out={EMPTY: empty, "listed duplicates": skipped})


def class_folders(root: Path, skip: Collection[str] = ()) -> Found:
    return scan({folder.name: folder for folder in subfolders(root)}, skip)


def split_folders(root: Path) -> ClassificationDataset:
    """A sample's name is its path from ``root``, since a class may have a folder in several splits."""
    items: dict[str, list[tuple[str, str]]] = {}
    empty: list[str] = []
    for directory_name, split in _find_splits(root).items():
        scan_result = class_folders(root / directory_name)
        empty += [f"{directory_name}/{label}" for label in scan_result.left_out[EMPTY]]
        for label, names in scan_result.classes.items():
            items.setdefault(split, []).extend((label, f"{directory_name}/{label}/{name}") for name in names)
    splits = {split: by_label(own) for split, own in items.items()}
    classes = by_label(item for own in items.values() for item in own)
    notes = []
    if root.name in DOMAINS:
        notes.append("The splits are this copy's own folders, and its images are used as they are.")
    uses = Counter(label for own in splits.values() for label in own)
    if shared := [label for label, count in uses.items() if count > 1]:
        notes.append(f"{len(shared)} classes, such as {shared[0]!r}, are in several splits, so not novel.")
    source = Files(dict.fromkeys(classes, root))
    dataset = ClassificationDataset(
        root.name, classes, source, splits=splits, left_out={EMPTY: empty}, off_protocol=notes
    )
    return inspect_custom_files(dataset, root, {name for names in classes.values() for name in names})


def inspect_custom_files(
    dataset: ClassificationDataset, root: Path, used_names: set[str], split_file: Path | None = None
) -> ClassificationDataset:
    """Record in ``dataset`` the files under ``root`` that are not in ``used_names``, and whether formats are mixed."""
    dataset.has_uniform_encoding = is_jpeg_only(used_names)
    if split_file and split_file.is_relative_to(root):
        used_names = used_names | {split_file.relative_to(root).as_posix()}
    dataset.left_out |= list_unused_files(root, used_names)
    return dataset


def omniglot(root: Path) -> Found:
    """The download, whose two folders tell the splits, or a single folder of alphabets."""
    parts = [root / name for name in OMNIGLOT_FOLDERS if (root / name).is_dir()]
    folders: dict[str, Path] = {}
    families = []
    published: dict[str, list[str]] = {split: [] for split in SPLITS}
    for part in parts or [root]:
        for alphabet in subfolders(part):
            own = {f"{alphabet.name}/{character.name}": character for character in subfolders(alphabet)}
            folders |= own
            families.append(list(own))
            if parts:
                published["val" if alphabet.name in OMNIGLOT_VALIDATION else OMNIGLOT_FOLDERS[part.name]] += own
    found = scan(folders)
    found.hierarchy = Hierarchy("alphabet", sorted(filter(None, families)))
    found.published = published if parts else None
    return found


def _find_splits(root: Path) -> dict[str, str]:
    return detect_splits([directory.name for directory in subfolders(root) if _holds_images(directory)])


def _holds_images(directory: Path) -> bool:
    return any(map(is_image_name, walk_files(directory)))
