"""The downloads that pack many images in a file: QuickDraw, MNIST and CIFAR."""

import gzip
import pickle
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fsslab.data.classification.assembly import Found
from fsslab.data.classification.names import Numbers
from fsslab.data.classification.sources import Rows, Source, numbered_rows
from fsslab.data.dataset import Classes, Item
from fsslab.data.listing import is_visible
from fsslab.data.tables import reading
from fsslab.errors import InputError

MNIST_IMAGES, MNIST_LABELS = "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"


class Bitmaps(Source):
    """QuickDraw's ``<class>.npy`` files, which are mapped for one row at a time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def _offsets(self) -> dict[str, int]:
        """Each class's header length. As a cached property, it is not part of the dataset's stamp."""
        return {}

    def read(self, item: Item) -> np.ndarray:
        return np.array(_bitmaps(self.folder / f"{item.label}.npy")[int(item.name)]).reshape(28, 28)

    def get_signature(self, item: Item) -> bytes:
        """Read one row without mapping the file, which is ten times slower."""
        path = self.folder / f"{item.label}.npy"
        if item.label not in self._offsets:
            self._offsets[item.label] = path.stat().st_size - _bitmaps(path).nbytes
        with path.open("rb", buffering=0) as stream:
            stream.seek(self._offsets[item.label] + 28 * 28 * int(item.name))
            return stream.read(28 * 28)

    def files(self, classes: Classes) -> Iterator[Path]:
        return (self.folder / f"{label}.npy" for label in classes)


def is_quickdraw(root: Path) -> bool:
    for file in _arrays(root):
        try:
            _bitmaps(file)
        except InputError:
            continue
        return True
    return False


def quickdraw(root: Path) -> Found:
    return Found({file.stem: Numbers(len(_bitmaps(file))) for file in _arrays(root)}, Bitmaps(root))


def mnist(root: Path) -> Found:
    suffix = ".gz" if (root / f"{MNIST_IMAGES}.gz").is_file() else ""
    files = [root / f"{name}{suffix}" for name in (MNIST_IMAGES, MNIST_LABELS)]
    opener: Any = gzip.open if suffix else open
    with reading(files[1]), opener(files[1], "rb") as file:
        labels = np.frombuffer(file.read(), np.uint8, offset=8)
    with reading(files[0]), opener(files[0], "rb") as file:
        pixels = np.frombuffer(file.read(), np.uint8, offset=16).reshape(len(labels), 28, 28)
    return Found(numbered_rows(labels), Rows(pixels, files))


def cifar10(root: Path) -> Found:
    return _cifar(root / "test_batch", root / "batches.meta", b"label")


def cifar100(root: Path) -> Found:
    return _cifar(root / "test", root / "meta", b"fine_label")


def _arrays(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("*.npy") if is_visible(file.name))


def _bitmaps(file: Path) -> np.ndarray:
    with reading(file):
        rows = np.load(file, mmap_mode="r", allow_pickle=False)
        if rows.shape[1:] != (784,) or rows.dtype not in (np.uint8, bool):
            raise ValueError(f"it holds {rows.dtype} of shape {rows.shape}, not rows of 784 bytes")
    return rows


def _cifar(batch: Path, meta: Path, key: bytes) -> Found:
    with reading(meta), meta.open("rb") as file:
        names = [name.decode() for name in _ArraysOnly(file, encoding="bytes").load()[key + b"_names"]]
    with reading(batch), batch.open("rb") as file:
        stored = _ArraysOnly(file, encoding="bytes").load()
        labels = [names[number] for number in stored[key + b"s"]]
        pixels = stored[b"data"].reshape(len(labels), 3, 32, 32).transpose(0, 2, 3, 1)
    return Found(numbered_rows(labels), Rows(pixels, [batch, meta]))


class _ArraysOnly(pickle.Unpickler):
    """Builds plain containers and NumPy arrays, and can call nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.")
        if f"{module}.{name}" not in (
            "numpy.ndarray",
            "numpy.dtype",
            "numpy._core.multiarray._reconstruct",
            "numpy._core.numeric._frombuffer",
            "_codecs.encode",
        ):
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return super().find_class(module, name)
