"""Fetching the benchmarks' data, or saying where to get what has no downloader."""

import tarfile
import zipfile
import zlib
from collections.abc import Mapping
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from fsslab.data.classification.imagenet import DUPLICATE_LISTS, SPECIFICATION
from fsslab.errors import InputError, require_choice
from fsslab.storage import atomic

_GITHUB = "https://raw.githubusercontent.com"
_META_DATASET = (
    f"{_GITHUB}/google-research/meta-dataset/167609505780a3dc604f50206253d65839093be9/meta_dataset/dataset_conversion"
)
_PATNET = f"{_GITHUB}/slei109/PATNet/0155c5fe9212f46ce98c6c32c495008e92bb4795/data"
_GTSRB = "https://sid.erda.dk/public/archives/daaeac0d7ce1152aea9b61d9f1e19370"
_FAILURES = (OSError, RuntimeError, EOFError, HTTPException, tarfile.TarError, zipfile.BadZipFile, zlib.error)


class Recipe(NamedTuple):
    """How to get one data set.

    Attributes:
        torchvision: Its data set classes, each with the options to build it with.
        lists: The address of each small published file, under its path in the data set's folder.
        by_hand: What the user has to fetch.
    """

    torchvision: tuple[tuple[str, dict[str, Any]], ...] = ()
    archive: str | None = None
    lists: Mapping[str, str] = {}
    by_hand: str | None = None


def _splits(name: str) -> dict[str, str]:
    return {f"{name}_splits.json": f"{_META_DATASET}/splits/{name}_splits.json"}


RECIPES = {
    "ilsvrc_2012": Recipe(
        lists={SPECIFICATION: f"{_META_DATASET}/dataset_specs/{SPECIFICATION}"}
        | {name: f"{_META_DATASET}/{name}" for name in DUPLICATE_LISTS},
        by_hand="ILSVRC2012_img_train.tar from https://www.image-net.org (it needs an account; each archive "
        "inside it goes into a folder of its own name)",
    ),
    "omniglot": Recipe((("Omniglot", {"background": True}), ("Omniglot", {"background": False}))),
    "aircraft": Recipe((("FGVCAircraft", {}),), lists=_splits("aircraft")),
    "cu_birds": Recipe(
        lists=_splits("cu_birds"),
        by_hand="CUB_200_2011.tgz from https://www.vision.caltech.edu/datasets/cub_200_2011",
    ),
    "dtd": Recipe((("DTD", {}),), lists=_splits("dtd")),
    "quickdraw": Recipe(
        lists=_splits("quickdraw"),
        by_hand="the .npy files of https://console.cloud.google.com/storage/quickdraw_dataset/full/numpy_bitmap",
    ),
    "fungi": Recipe(
        lists=_splits("fungi"),
        by_hand="https://labs.gbif.org/fgvcx/2018/fungi_train_val.tgz and "
        "https://labs.gbif.org/fgvcx/2018/train_val_annotations.tgz",
    ),
    "vgg_flower": Recipe((("Flowers102", {}),), lists=_splits("vgg_flower")),
    # torchvision's GTSRB class fetches another, smaller training archive than the benchmark's.
    "traffic_sign": Recipe(archive=f"{_GTSRB}/GTSRB_Final_Training_Images.zip"),
    "mscoco": Recipe(
        lists=_splits("mscoco"),
        by_hand="train2017.zip and annotations_trainval2017.zip from https://cocodataset.org",
    ),
    "mnist": Recipe((("MNIST", {"train": False}),)),
    "cifar10": Recipe((("CIFAR10", {"train": False}),)),
    "cifar100": Recipe((("CIFAR100", {"train": False}),)),
    "voc": Recipe((("VOCSegmentation", {"year": "2012", "image_set": "trainval"}),)),
    "fss": Recipe(
        lists={f"splits/{part}.txt": f"{_PATNET}/splits/fss/{part}.txt" for part in ("trn", "val", "test")},
        by_hand="FSS-1000 from https://github.com/HKUSTCV/FSS-1000",
    ),
    "deepglobe": Recipe(
        by_hand="the training scenes and masks of "
        "https://www.kaggle.com/datasets/balraj98/deepglobe-land-cover-classification-dataset"
    ),
    "isic": Recipe(
        lists={"class_id.csv": f"{_PATNET}/isic/class_id.csv"},
        by_hand="the 2018 Task 1 training images and ground truth from https://challenge.isic-archive.com/data",
    ),
    "lung": Recipe(by_hand="https://www.kaggle.com/datasets/nikhilpandey360/chest-xray-masks-and-labels"),
}
NAMES = tuple(RECIPES)


def download(name: str, folder: Path) -> str:
    """Fetch what can be fetched of a data set into ``folder/name``, and say what is left to do.

    Lists and archives that are there already are not fetched again.
    """
    require_choice("data set", name, NAMES)
    recipe, target = RECIPES[name], Path(folder).expanduser() / name
    try:
        _fetch(recipe, target)
    except _FAILURES as error:
        raise InputError(
            f"Could not download {name} into {target} ({error}). Check the connection and that the folder "
            "is writable, remove any half-fetched archive from it, and try again."
        ) from error
    present = ["the images"] * bool(recipe.torchvision or recipe.archive) + list(recipe.lists)
    lines = [f"Fetched for {name}, in {target}: {', '.join(present)}."] if present else []
    if recipe.by_hand:
        lines.append(f"The images of {name} have no downloader. Get {recipe.by_hand}, and unpack in {target}.")
    return "\n".join(lines)


def _fetch(recipe: Recipe, target: Path) -> None:
    from torchvision import datasets

    target.mkdir(parents=True, exist_ok=True)
    for kind, options in recipe.torchvision:
        if kind == "VOCSegmentation" and (target / "VOCdevkit/VOC2012").exists():  # torchvision would extract over it
            for archive in target.glob("VOC*2012.tar"):
                _extract_missing_files(archive, target)
        else:
            getattr(datasets, kind)(str(target), download=True, **options)
    if recipe.archive:
        archive = target / recipe.archive.rpartition("/")[2]
        _fetch_file(recipe.archive, archive)
        _extract_missing_files(archive, target)
    for path, address in recipe.lists.items():
        _fetch_file(address, target / path)


def _extract_missing_files(archive: Path, directory: Path) -> None:
    """Extract ``archive`` into ``directory`` without replacing any file."""
    from torchvision.datasets.utils import extract_archive

    with TemporaryDirectory(prefix=".", dir=directory) as staging_directory:
        extract_archive(archive, staging_directory)
        for source in list(Path(staging_directory).rglob("*")):
            destination = directory / source.relative_to(staging_directory)
            if source.is_file() and not destination.exists():
                destination.parent.mkdir(parents=True, exist_ok=True)
                source.rename(destination)


def _fetch_file(address: str, path: Path) -> None:
    from torchvision.datasets.utils import download_url

    if not path.exists():
        with atomic(path) as temporary:
            download_url(address, temporary.parent, temporary.name)
