"""The output files and the resumable progress of one labelling run."""

import uuid
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

import fsslab
from fsslab.data.tables import csv_text
from fsslab.errors import InputError
from fsslab.labelling.queries import QueryListing
from fsslab.storage import Record
from fsslab.storage.hashing import digest, tensors_digest
from fsslab.storage.outputs import OutputDirectory, append_json_line, create_file_name, read_json_lines

MASK_TABLE_NAME = "masks.csv"


class LabellingRun:
    """One table, with a row for each query, and the files that are written for each query.

    Each finished query is appended to a journal, which is deleted once the table is written. A run that finds the
    journal of an equal predictor skips the queries in it.

    Args:
        listing: The queries.
        table_path: The CSV file. All other outputs are in or below its directory.
        targets: The output files of each query.
    """

    def __init__(self, listing: QueryListing, table_path: Path, targets: Mapping[Path, Iterable[Path]] = {}) -> None:
        self.outputs = OutputDirectory(table_path.parent)
        self.targets = {file: list(targets.get(file, ())) for file in listing.images}
        self.rows: dict[Path, Record] = {file: {"file": str(file)} for file in listing.images}
        self.rows |= {file: {"file": str(file), "error": error} for file, error in listing.errors.items()}
        self._table_path = table_path
        self._journal_path = table_path.with_name(create_file_name(f".{table_path.name}", ".progress"))
        self._query_keys: dict[Path, str] = {}

    def require_writable(self, overwrite: bool, support_files: Iterable[Path] = ()) -> None:
        """Raise ``InputError`` if an output is an input, or if a new run may not replace it.

        The outputs of an interrupted run need no ``overwrite``, and are checked by ``start``.
        """
        paths = self._list_outputs(self.targets)
        existing_paths = [path for path in paths if path.exists()]
        input_paths = {path.resolve() for path in (*self.targets, *support_files)} if existing_paths else set()
        for path in existing_paths:
            if path.resolve() in input_paths:
                raise InputError(f"{path} is one of the inputs, and would be overwritten. Pass another `out`.")
        if self._journal_path.exists():
            return
        self.outputs.require_replaceable(paths)
        if existing_paths and not overwrite:
            raise InputError(f"{existing_paths[0]} exists already. Pass another `out`, or `overwrite` to replace it.")

    def start(self, predictor: Any, examples: Iterable[Path]) -> dict[Path, Record]:
        """Return the results that an interrupted run with an equal ``predictor`` recorded for unchanged queries."""
        predictor_key = _hash_predictor(predictor)
        records = read_json_lines(self._journal_path)
        is_resumed = records[:1] == [predictor_key]
        recorded_results = dict(records[1:]) if is_resumed else {}
        for file in self.targets.keys() - set(examples):
            with suppress(OSError):  # reading the file reports the error
                status = file.stat()
                self._query_keys[file] = digest([file.absolute(), status.st_size, status.st_mtime_ns])
        results = {
            file: recorded_results[key]
            for file, key in self._query_keys.items()
            if key in recorded_results and all(path.exists() for path in self.targets[file])
        }
        if self._journal_path.exists():
            self.outputs.require_replaceable(self._list_outputs(self.targets.keys() - results.keys()))
        if not is_resumed:
            self._journal_path.unlink(missing_ok=True)
            append_json_line(self._journal_path, predictor_key)
        return results

    def record_result(self, file: Path, result: Record) -> None:
        """Append ``result``, which must be JSON, to the journal. The outputs of ``file`` must be complete."""
        if file in self._query_keys:
            append_json_line(self._journal_path, [self._query_keys[file], result])

    def finish(self, columns: list[str]) -> pd.DataFrame:
        """Delete earlier outputs of the queries that failed, and write and return the table."""
        failed_files = [file for file in self.targets if "error" in self.rows[file]]
        self.outputs.remove_unmodified(path for file in failed_files for path in self.targets[file])
        columns = ["file", *columns, "certainty", "source", "error"]
        table = pd.DataFrame(self.rows.values(), columns=columns, dtype=object)
        table = table.astype({name: float for name in ("area", "certainty") if name in table}).round(4)
        self.outputs.write_text(self._table_path, csv_text(table))
        self._journal_path.unlink(missing_ok=True)
        self.outputs.compact_manifest()
        return table

    def remove_stale_targets(self) -> None:
        """Delete the unmodified files that earlier runs wrote in this directory, and that this run does not write."""
        self.outputs.remove_unmodified(set(self.outputs.list_files()) - set(self._list_outputs(self.targets)))

    def _list_outputs(self, files: Iterable[Path]) -> list[Path]:
        return [self._table_path, *(path for file in files for path in self.targets[file])]


def create_segmentation_run(listing: QueryListing, output_directory: Path) -> LabellingRun:
    """Return the run whose targets are each query's mask and overlay, in the query's relative subdirectory.

    If two queries differ only by extension, their output names include it.
    """
    stem_counts = Counter(str(name.parent / name.stem).casefold() for name in listing.images.values())
    files_by_name: dict[str, Path] = {}
    targets = {}
    for file, name in listing.images.items():
        stem = name.stem if stem_counts[str(name.parent / name.stem).casefold()] == 1 else name.name
        if (other_file := files_by_name.setdefault(str(name.parent / stem).casefold(), file)) != file:
            raise InputError(f"{other_file} and {file} are both named {stem}. Rename one, or label them separately.")
        mask_path = output_directory / name.parent / create_file_name(stem, "_mask.png")
        targets[file] = mask_path, output_directory / "overlays" / name.parent / create_file_name(stem, ".jpg")
    return LabellingRun(listing, output_directory / MASK_TABLE_NAME, targets)


def _hash_predictor(predictor: Any) -> str:
    """Return a hash of what ``predictor.save`` stores. A predictor that cannot be saved gets a unique value."""
    if getattr(predictor, "origin", None) is None:
        return uuid.uuid4().hex
    tensors, state = predictor._state()
    class_name = type(predictor).__qualname__
    return digest(
        [
            fsslab.__version__,
            class_name,
            vars(predictor.origin),
            state,
            predictor.intensity_range,
            tensors_digest(tensors),
        ]
    )
