"""A folder being labelled. What a person labels is written at once, and is there when they come back."""

import io
import os
import tempfile
from abc import ABC, abstractmethod
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from fsslab.data.images import read_image
from fsslab.data.listing import IMAGE_SUFFIXES, image_files, is_visible
from fsslab.data.mask_encoding import VOID, Foreground
from fsslab.data.masks import read_label_maps, read_mask
from fsslab.data.raster import read_raster
from fsslab.data.segmentation.dataset import require_same_shape
from fsslab.errors import InputError
from fsslab.labelling.batch import classify_files, segment_files
from fsslab.labelling.pictures import has_class_palette, mask_picture
from fsslab.labelling.queries import PROJECT_DIRECTORY_NAME, QueryListing, list_queries
from fsslab.labelling.run import LabellingRun, create_segmentation_run
from fsslab.labelling.trust import Trust, leave_one_out
from fsslab.storage import PathLike, atomic, load_json, load_tensors, save_json
from fsslab.storage.outputs import MANIFEST_NAME, OutputDirectory, create_file_name

_PREDICTOR_NAME = "predictor.safetensors"
_RESULT_NAMES = "predicted", "labels.csv", _PREDICTOR_NAME
_EXAMPLE_NAMES = "painted", "examples.json"
_ARCHIVE_PREFIX = "earlier-results-"


class Project(ABC):
    """The images directly in ``folder``, which is made if it is missing. None of them is ever changed.

    Examples and results are kept in ``out``, by default ``fsslab-output`` inside the folder.
    """

    def __init__(self, folder: PathLike, method: Any, out: PathLike | None = None) -> None:
        self.folder = Path(folder).expanduser()
        if not self.folder.parent.is_dir():
            raise InputError(f"There is no folder {self.folder}. Check the path.")
        self.folder.mkdir(exist_ok=True)
        self.out = Path(out).expanduser() if out else self.folder / PROJECT_DIRECTORY_NAME
        self.method = method
        self.results: pd.DataFrame | None = None

    @property
    def files(self) -> list[Path]:
        return image_files(self.folder)

    @property
    @abstractmethod
    def examples(self) -> dict[Path, Any]:
        """What has been labelled by hand."""

    def add(self, name: str, content: bytes) -> Path:
        """Put an uploaded image in the folder."""
        file = self.folder / PureWindowsPath(name).name
        if file.suffix.lower() not in IMAGE_SUFFIXES or not is_visible(file.name):
            raise InputError(f"{file.name} is not named like an image. Upload JPEG, PNG or TIFF files.")
        if file.exists() and file.read_bytes() != content:
            raise InputError(f"The folder already has another {file.name}. Rename the upload.")
        try:
            Image.open(io.BytesIO(content)).load()
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise InputError(f"{file.name} cannot be read as an image. Upload another copy.") from error
        with atomic(file) as temporary:
            temporary.write_bytes(content)
        return file

    def run(self) -> pd.DataFrame:
        """Fit to the examples, label every image, and save the results and ``predictor.safetensors``.

        Raises:
            InputError: If a result would replace a file that fsslab did not write, or that was edited since.
        """
        if not (examples := self.examples):
            raise InputError("Nothing is labelled yet. Label at least one example.")
        self._archive_unverifiable_results()
        listing = self._list_queries()
        outputs = OutputDirectory(self.out)
        outputs.require_replaceable([self.out / _PREDICTOR_NAME])
        self._create_run(listing).require_writable(overwrite=True)
        predictor = self.method.fit(list(examples), list(examples.values()))
        self.results = self._write_results(predictor, listing, examples)
        if hasattr(predictor, "save"):
            with outputs.write(self.out / _PREDICTOR_NAME) as temporary_path:
                predictor.save(temporary_path)
        return self.results

    def trust(self) -> Trust:
        examples = self.examples
        return leave_one_out(self.method, list(examples), list(examples.values()))

    def least_certain(self, count: int = 6) -> list[Path]:
        """The images to label next, by the last run."""
        if self.results is None:
            return []
        guessed, done = self.results[self.results["source"] == "model"], self.examples
        files = map(Path, guessed.sort_values("certainty", kind="stable")["file"])
        return [file for file in files if file not in done][:count]

    @abstractmethod
    def _create_run(self, listing: QueryListing) -> LabellingRun: ...

    @abstractmethod
    def _write_results(self, predictor: Any, listing: QueryListing, examples: dict[Path, Any]) -> pd.DataFrame: ...

    def _list_queries(self) -> QueryListing:
        excluded = [self.out, *(self.out / name for name in _RESULT_NAMES + _EXAMPLE_NAMES)]
        return list_queries(self.folder, [*excluded, *self.out.glob(f"{_ARCHIVE_PREFIX}*")], recursive=False)

    def _resolve_image(self, file: PathLike) -> Path:
        """Return the entry of ``files`` that ``file``, a file name or a path, refers to."""
        path = Path(file).expanduser()
        is_in_directory = path.parent == Path() or path.parent.resolve() == self.folder.resolve()
        is_image = path.suffix.lower() in IMAGE_SUFFIXES and is_visible(path.name)
        if not (is_in_directory and is_image and path.name in os.listdir(self.folder)):  # noqa: PTH208
            raise InputError(f"{file} is not an image in {self.folder}. Pass one of `project.files`, or its name.")
        return self.folder / path.name

    def _archive_unverifiable_results(self) -> None:
        """Move results that predate the manifest into a new subdirectory, because edits to them cannot be detected."""
        if (self.out / MANIFEST_NAME).exists():
            return
        try:
            _, record = load_tensors(self.out / _PREDICTOR_NAME, "predictor")
        except InputError:
            return
        if "method" in record:
            archive_directory = Path(tempfile.mkdtemp(prefix=_ARCHIVE_PREFIX, dir=self.out))
            for name in _RESULT_NAMES:
                if (self.out / name).exists():
                    (self.out / name).rename(archive_directory / name)

    def __repr__(self) -> str:
        return f"{len(self.files)} images, of which {len(self.examples)} labelled"


class MaskProject(Project):
    """Examples are maps of class numbers from 1, kept under ``painted``. Results go under ``predicted``."""

    @property
    def examples(self) -> dict[Path, np.ndarray]:
        return {file: self.mask(file) for file in self.files if self._painted(file).exists()}

    def mask(self, file: Path) -> np.ndarray:
        if (painted := self._painted(file)).exists():
            return read_raster(painted).samples[..., 0].copy()
        return np.zeros(read_image(file).shape[:2], np.uint8)

    def paint(self, file: PathLike, mask: Any, *, foreground: Foreground = None) -> None:
        """Set the example of ``file`` to an array of class numbers, or to what ``read_mask`` returns for ``mask``.

        Class numbers range from 1 to 254, and the ignore index beside them is background. An empty mask withdraws the
        example. ``foreground`` is passed to ``read_mask``.
        """
        file = self._resolve_image(file)
        labels = _read_class_numbers(mask, foreground)
        require_same_shape(read_image(file), labels, f"The mask of {file.name}")
        if not labels.any():
            return self._painted(file).unlink(missing_ok=True)
        with atomic(self._painted(file)) as temporary:
            return mask_picture(labels).save(temporary)

    def overlay(self, file: Path) -> Path:
        return self._create_run(self._list_queries()).targets[self._resolve_image(file)][1]

    def _painted(self, file: Path) -> Path:
        return self.out / "painted" / create_file_name(file.name, ".png")

    def _create_run(self, listing: QueryListing) -> LabellingRun:
        return create_segmentation_run(listing, self.out / "predicted")

    def _write_results(self, predictor: Any, listing: QueryListing, examples: dict[Path, Any]) -> pd.DataFrame:
        one_class = len({n for mask in examples.values() for n in np.unique(mask).tolist()} - {0}) == 1
        painted = {file: mask > 0 if one_class else mask for file, mask in examples.items()}
        table = segment_files(predictor, listing, self.out / "predicted", overwrite=True, painted=painted)
        self._create_run(listing).remove_stale_targets()
        return table


class LabelProject(Project):
    """Examples are kept in ``examples.json``, and results go to ``labels.csv``."""

    @property
    def examples(self) -> dict[Path, str]:
        named = self._named()
        return {file: named[file.name] for file in self.files if file.name in named}

    def name(self, file: PathLike, label: Any) -> None:
        """Set the label of ``file``, one of ``files``. It is stored as text. None, NaN or "" removes the example."""
        label = label.item() if hasattr(label, "item") else label
        named = self._named() | {self._resolve_image(file).name: "" if pd.isna(label) is True else str(label).strip()}
        save_json(self.out / "examples.json", "examples", {"labels": {k: v for k, v in named.items() if v}})

    def _named(self) -> dict[str, str]:
        return load_json(file, "examples")["labels"] if (file := self.out / "examples.json").exists() else {}

    def _create_run(self, listing: QueryListing) -> LabellingRun:
        return LabellingRun(listing, self.out / "labels.csv")

    def _write_results(self, predictor: Any, listing: QueryListing, examples: dict[Path, Any]) -> pd.DataFrame:
        return classify_files(predictor, listing, self.out / "labels.csv", overwrite=True, named=examples)


def _read_class_numbers(mask: Any, foreground: Foreground) -> np.ndarray:
    """Return (height, width) uint8 class numbers: those of an exact integer array, or else 1 for the foreground.

    A mask image that fsslab wrote is read as the array of its palette indices.
    """
    if foreground is None and not isinstance(mask, np.ndarray) and has_class_palette(raster := read_raster(mask)):
        mask = raster.samples[..., 0]
    if foreground is None and isinstance(mask, np.ndarray) and mask.ndim == 2 and mask.dtype.kind in "iu":
        (labels,) = read_label_maps([mask], "classes")
        class_numbers = np.where(labels > 0, mask, 0)
        if class_numbers.max() < VOID and len(np.unique(class_numbers)) == len(np.unique(labels)):
            return class_numbers.astype(np.uint8)
    return read_mask(mask, foreground=foreground).astype(np.uint8)
