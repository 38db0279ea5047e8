"""A predictor run over many files. An unreadable one gets a row with its ``error``, and costs only itself."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fsslab.data.images import read_image
from fsslab.data.prefetch import map_in_threads
from fsslab.errors import InputError
from fsslab.labelling.pictures import mask_picture, overlay
from fsslab.labelling.queries import Queries, list_queries
from fsslab.labelling.run import LabellingRun, create_segmentation_run
from fsslab.progress import track
from fsslab.storage import PathLike, Record

_JOURNAL_INTERVAL = 1024  # classified images between two journal updates
_SURE = 0.75


class Segmentation(NamedTuple):
    """A file's (height, width, 3) pixels, with its mask, the predictor's probabilities, or both."""

    file: Path
    pixels: np.ndarray
    mask: Any = None
    probabilities: np.ndarray | None = None


def segment_files(
    predictor: Any, queries: Queries, out: PathLike, *, overwrite: bool = False, painted: Mapping[Path, Any] = {}
) -> pd.DataFrame:
    """Write ``NAME_mask.png`` and ``overlays/NAME.jpg`` for each query, and ``masks.csv``. An interrupted run resumes.

    Args:
        predictor: A fitted segmentation predictor.
        queries: Image files and directories. Subdirectories are searched, and mirrored in ``out``.
        out: The output directory.
        overwrite: Whether to replace the outputs of a finished run. A foreign or edited file is never replaced.
        painted: Masks to write in place of predictions, by query file.

    Returns:
        The table in ``masks.csv``. ``area`` is the mask's fraction of the image. ``certainty``, if the predictor has
        probabilities, is the fraction of the possible object whose class has a probability above 0.75.
    """
    output_directory = Path(out)
    listing = list_queries(queries, [output_directory])
    run = create_segmentation_run(listing, output_directory)
    run.require_writable(overwrite)
    resumed_results = run.start(predictor, painted)

    def fill_row(file: Path, result: Record) -> None:
        mask_name = run.targets[file][0].relative_to(output_directory).as_posix()
        run.rows[file] |= result | {"mask": mask_name, "source": "example" if file in painted else "model"}

    def write_outputs(segmentation: Segmentation) -> int:
        mask = segmentation.mask
        certainty = None
        if segmentation.probabilities is not None:
            mask = predictor.choose(segmentation.probabilities) if mask is None else mask
            certainty = _compute_certainty(segmentation.probabilities)
        images = mask_picture(mask), overlay(segmentation.pixels, mask)
        for path, image in zip(run.targets[segmentation.file], images, strict=True):
            with run.outputs.write(path) as temporary_path:
                image.save(temporary_path)
        result = {"area": float(np.atleast_3d(mask).any(2).mean()), "certainty": certainty}
        run.record_result(segmentation.file, result)
        fill_row(segmentation.file, result)
        return 4 * segmentation.pixels.nbytes  # an estimate that includes the probabilities

    for file, result in resumed_results.items():
        fill_row(file, result)
    pending_rows = {file: run.rows[file] for file in listing.images if file not in resumed_results}
    segmentations = _segment_images(predictor, pending_rows, painted)
    deque(map_in_threads(write_outputs, segmentations, int, enabled=_is_accelerated(predictor)), maxlen=0)
    return run.finish(["mask", "area"])


def classify_files(
    predictor: Any, queries: Queries, out: PathLike, *, overwrite: bool = False, named: Mapping[Path, Any] = {}
) -> pd.DataFrame:
    """Write a CSV table with a label for each query. An interrupted run resumes.

    Args:
        predictor: A fitted classification predictor.
        queries: Image files and directories. Subdirectories are searched.
        out: The CSV file.
        overwrite: Whether to replace the table of a finished run. A foreign or edited file is never replaced.
        named: Labels to write in place of predictions, by query file.

    Returns:
        The table. ``certainty`` is the difference between the two largest softmax probabilities.
    """
    listing = list_queries(queries, [Path(out)])
    run = LabellingRun(listing, Path(out))
    run.require_writable(overwrite)
    results = run.start(predictor, named)
    pending_rows = {file: run.rows[file] for file in listing.images if file not in results}
    for file, result in _classify_images(predictor, pending_rows):
        run.record_result(file, result)
        results[file] = result
    for file, result in results.items():
        row = {"label": predictor.classes[result["class_index"]], "certainty": result["certainty"], "source": "model"}
        run.rows[file] |= {"label": named[file], "source": "example"} if file in named else row
    return run.finish(["label"])


def _classify_images(predictor: Any, rows: Mapping[Path, Record]) -> Iterator[tuple[Path, Record]]:
    """Yield each readable file with its ``class_index`` and ``certainty``."""
    is_accelerated = _is_accelerated(predictor)
    pending_files: deque[Path] = deque()

    def load_images() -> Iterator[Any]:
        load = predictor.load_query if is_accelerated else _get_query_reader(predictor)
        for file, image in _load_files(rows, load, use_threads=is_accelerated):
            pending_files.append(file)
            yield image

    images = load_images()
    for first_image in images:
        logits = predictor.logits(chain([first_image], islice(images, _JOURNAL_INTERVAL - 1)))
        probabilities, class_indices = (tensor.tolist() for tensor in logits.softmax(1).topk(2))
        for (best, second), (class_index, _) in zip(probabilities, class_indices, strict=True):
            yield pending_files.popleft(), {"class_index": class_index, "certainty": best - second}


def _get_query_reader(predictor: Any) -> Callable[[Path], np.ndarray]:
    """Return the reader that applies the predictor's intensity range. A user's predictor may have none."""
    return getattr(predictor, "read_query", read_image)


def _is_accelerated(predictor: Any) -> bool:
    """Return whether the predictor runs on an accelerator, and can load its queries in threads."""
    return hasattr(predictor, "load_query") and predictor.device.type != "cpu"


def _load_files(
    rows: Mapping[Path, Record], load: Callable[[Path], Any], *, use_threads: bool = False
) -> Iterator[tuple[Path, Any]]:
    """Yield each readable file with the result of ``load``. Set ``error`` in the row of every other file."""

    def try_load(file: Path) -> Any:
        try:
            return load(file)
        except InputError as error:
            rows[file]["error"] = str(error)
            return None

    results = map_in_threads(try_load, rows, lambda result: getattr(result, "nbytes", 0), enabled=use_threads)
    for file, result in zip(track(rows, "Labelling"), results, strict=True):
        if result is not None:
            yield file, result


def _segment_images(predictor: Any, rows: Mapping[Path, Record], painted: Mapping[Path, Any]) -> Iterator[Segmentation]:
    """Yield the result for each readable file: first those in ``painted``, then the predicted ones."""
    painted_rows = {file: row for file, row in rows.items() if file in painted}
    for file, pixels in _load_files(painted_rows, _get_query_reader(predictor)):
        yield Segmentation(file, pixels, mask=painted[file])
    query_rows = {file: row for file, row in rows.items() if file not in painted}
    if hasattr(predictor, "stream_predictions"):
        yield from _segment_in_batches(predictor, query_rows)
        return
    for file, pixels in _load_files(query_rows, _get_query_reader(predictor)):
        if hasattr(predictor, "probabilities"):
            yield Segmentation(file, pixels, probabilities=predictor.probabilities(pixels))
        else:
            yield Segmentation(file, pixels, mask=predictor.predict(pixels))


def _segment_in_batches(predictor: Any, rows: Mapping[Path, Record]) -> Iterator[Segmentation]:
    pending: deque[tuple[Path, np.ndarray]] = deque()

    def load_queries() -> Iterator[Any]:
        for file, query in _load_files(rows, predictor.load_query, use_threads=_is_accelerated(predictor)):
            pending.append((file, query.pixels))
            yield query

    for mask, probabilities in predictor.stream_predictions(load_queries()):
        yield Segmentation(*pending.popleft(), mask=mask, probabilities=probabilities)


def _compute_certainty(probabilities: np.ndarray) -> float:
    is_binary = probabilities.ndim == 2
    background = 1 - probabilities if is_binary else probabilities[0]
    foreground = probabilities if is_binary else probabilities[1:].max(0)
    candidate_count = np.count_nonzero(background < _SURE)
    return float(np.count_nonzero(foreground > _SURE) / candidate_count) if candidate_count else 1.0
