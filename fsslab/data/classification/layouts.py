"""Recognising what a folder holds."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from fsslab.data.classification import annotated, folders, packed
from fsslab.data.classification.assembly import Found, assemble
from fsslab.data.classification.dataset import ClassificationDataset
from fsslab.data.classification.domains import DOMAINS
from fsslab.data.classification.imagenet import imagenet, is_imagenet
from fsslab.data.classification.splits import Lookup
from fsslab.data.listing import subfolders
from fsslab.errors import InputError
from fsslab.storage import PathLike

Test = Callable[[Path], bool]
Reader = Callable[[Path, Lookup], Found]
Loader = Callable[..., ClassificationDataset]


class Layout(NamedTuple):
    """``tops`` are the folders that the archive, or torchvision's downloader, unpacks it into."""

    test: Test
    read: Reader
    tops: tuple[str, ...] = ()


def _has(*needed: str | tuple[str, ...]) -> Test:
    """A test for a path matching each pattern; a tuple of patterns gives alternatives."""
    choices = [(entry,) if isinstance(entry, str) else entry for entry in needed]
    return lambda folder: all(any(any(folder.glob(pattern)) for pattern in own) for own in choices)


def _plain(read: Callable[[Path], Found]) -> Reader:
    return lambda folder, _: read(folder)


def _inside(*places: str) -> Reader:
    """Class folders, in the first of these places that exists."""
    return _plain(lambda root: folders.class_folders(next(root / at for at in places if (root / at).is_dir())))


def _is_dtd(folder: Path) -> bool:
    marked = folder.name == "dtd" or _has(("images/banded", "labels/labels_joint_anno.txt"))(folder)
    return marked and (folder / "images").is_dir()


def _is_fungi(folder: Path) -> bool:
    """Many sets have these two tables, so the name, or folders named ``<number>_<species>``, must agree."""
    marked = folder.name == "fungi" or _has("images/[0-9]*_*/")(folder)
    return marked and _has("train.json", "val.json")(folder)


def _is_cifar100(folder: Path) -> bool:
    return (folder / "meta").is_file() and (folder / "test").is_file()


LAYOUTS = {
    "omniglot": Layout(_has(tuple(folders.OMNIGLOT_FOLDERS)), _plain(folders.omniglot), ("omniglot-py",)),
    "aircraft": Layout(_has("data/variants.txt"), _plain(annotated.aircraft), ("fgvc-aircraft-2013b",)),
    "cu_birds": Layout(_has("classes.txt", "images/[0-2][0-9][0-9].*/"), _inside("images"), ("CUB_200_2011",)),
    "dtd": Layout(_is_dtd, _inside("images"), ("dtd", "dtd/dtd")),
    "quickdraw": Layout(packed.is_quickdraw, _plain(packed.quickdraw), ("numpy_bitmap",)),
    "fungi": Layout(_is_fungi, _plain(annotated.fungi)),
    "vgg_flower": Layout(_has("imagelabels.mat"), _plain(annotated.vgg_flower), ("flowers-102",)),
    "traffic_sign": Layout(
        _has(("Final_Training/Images", "Training/000[0-4][0-9]/GT-*.csv")),
        _inside("Final_Training/Images", "Training"),
        ("GTSRB", "gtsrb/GTSRB"),
    ),
    "mscoco": Layout(_has(annotated.COCO_TABLES), _plain(annotated.mscoco)),
    "mnist": Layout(_has(f"{packed.MNIST_IMAGES}*"), _plain(packed.mnist), ("MNIST/raw",)),
    "cifar10": Layout(_has("batches.meta"), _plain(packed.cifar10), ("cifar-10-batches-py",)),
    "cifar100": Layout(_is_cifar100, _plain(packed.cifar100), ("cifar-100-python",)),
    "ilsvrc_2012": Layout(is_imagenet, imagenet, ("ILSVRC2012_img_train", "train")),
}


def find_loader(root: Path, *, downloads_only: bool = False) -> Loader | None:
    """The loader of a Meta-Dataset download or a folder of class folders; None for anything else."""
    root = _absolute(root)
    if not root.is_dir():
        return None
    for name, layout in LAYOUTS.items():
        for place in _places(root, name, layout):
            if layout.test(place):
                return _loader(name, layout.read, place.relative_to(root))
    if downloads_only:
        return None
    if folders.holds_splits(root):
        return _load_split_folders
    if root.name == "omniglot" and folders.holds_alphabets(root):
        return _loader(root.name, _plain(folders.omniglot))
    if folders.holds_classes(root):
        return _create_class_loader(root)
    return None


def get_format_loader(root: Path, format_name: str) -> Loader:
    """Return the loader of ``root`` for a key of ``LAYOUTS``, or for ``classification``: any classification layout."""
    root = _absolute(root)
    if format_name not in LAYOUTS:
        return find_loader(root) or _create_class_loader(root)
    layout = LAYOUTS[format_name]
    for directory in [root, *(root / name for name in layout.tops)]:
        if directory.is_dir() and layout.test(directory):
            return _loader(format_name, layout.read, directory.relative_to(root))
    raise InputError(f"{root} does not contain the files of format={format_name!r}. Pass another `format`.")


def _create_class_loader(root: Path) -> Loader:
    if root.name in DOMAINS:
        return _loader(root.name, imagenet if root.name == "ilsvrc_2012" else _plain(_as_they_are))
    return _load_class_directories


def _load_class_directories(root: Path, splits: PathLike | None = None) -> ClassificationDataset:
    root = _absolute(root)
    dataset = _loader(root.name, _plain(folders.class_folders))(root, splits)
    used_names = {f"{label}/{name}" for label, names in dataset.classes.items() for name in names}
    split_file = Lookup([root], splits).split_file(root.name)
    return folders.inspect_custom_files(dataset, root, used_names, split_file)


def _places(root: Path, name: str, layout: Layout) -> Iterator[Path]:
    """A top folder counts only if it stands alone, so a folder of data sets is not taken for one."""
    yield root
    for top in layout.tops:
        for inner in top, top.removeprefix(f"{root.name}/"):
            allowed = {inner.partition("/")[0], "splits", "val", "test"}
            if (root / inner).is_dir() and (root.name == name or {f.name for f in subfolders(root)} <= allowed):
                yield root / inner


def _loader(name: str, read: Reader, inner: Path = Path()) -> Loader:
    def load(root: Path, splits: PathLike | None = None) -> ClassificationDataset:
        """``splits`` is a split file, or a folder that holds ``<name>.json`` or ``<name>_splits.json``."""
        root = _absolute(root)
        lookup = Lookup([root / inner, root], splits)
        found = read(root / inner, lookup)
        if not any(found.classes.values()):
            raise InputError(f"{root} is laid out as {name} but holds none of its images. Unpack them there.")
        return assemble(name, found, lookup)

    return load


def _load_split_folders(root: Path) -> ClassificationDataset:
    return folders.split_folders(_absolute(root))


def _absolute(root: Path) -> Path:
    """Links are kept, since a link's name may be what names the data set."""
    return root.resolve() if root.name == ".." else root.absolute()


def _as_they_are(root: Path) -> Found:
    found = folders.class_folders(root)
    if root.name in ("aircraft", "mscoco"):
        found.notes = ["The images are used as they are: class folders have no boxes to crop to."]
    if root.name == "omniglot":
        found.notes = ["There are no folders of alphabets, so classes are drawn uniformly."]
    return found
