"""File formats, hashes and caches. The package itself exports the functions that read and write files."""

from fsslab.storage.serialization import (
    FORMAT_VERSIONS,
    PathLike,
    Record,
    atomic,
    copy_file,
    load_json,
    load_tensors,
    save_json,
    save_tensors,
    write_text,
)

__all__ = [
    "FORMAT_VERSIONS",
    "PathLike",
    "Record",
    "atomic",
    "copy_file",
    "load_json",
    "load_tensors",
    "save_json",
    "save_tensors",
    "write_text",
]
