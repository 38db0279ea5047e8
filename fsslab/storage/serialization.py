"""The files that fsslab writes: whole or not at all, and in versioned formats."""

__lazy_modules__ = ["numpy", "safetensors", "safetensors.torch", "torch"]

import json
import os
import pickle
import shutil
import stat
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from fsslab.errors import InputError
from fsslab.storage.hashing import digest, hash_tensor

PathLike = str | os.PathLike[str]
Record = dict[str, Any]

FORMAT_VERSIONS = {
    "episodes": 1,
    "results": 1,
    "segmenter": 1,
    "transformer": 1,
    "backbone": 1,
    "bank": 1,
    "urt": 1,
    "finding": 1,
    "predictor": 1,
    "examples": 1,
    "features": 1,
}


@contextmanager
def atomic(path: PathLike, *, mode: int | None = None) -> Iterator[Path]:
    """Yield a temporary path that becomes ``path`` only if the block succeeds.

    Args:
        path: The file to write.
        mode: Its permission bits. By default an existing file keeps its own, and a new one follows the umask.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if mode is None and path.exists():
        mode = stat.S_IMODE(path.stat().st_mode)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        if mode is not None:
            temporary_path.touch(0o600)  # private while it is written
        yield temporary_path
        if mode is not None:
            with suppress(PermissionError):  # some file systems have no modes
                temporary_path.chmod(mode)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def save_json(path: PathLike, kind: str, record: Record) -> None:
    write_text(path, _stamped(kind, record))


def load_json(path: PathLike, kind: str) -> Record:
    try:
        return _checked(path, kind, json.loads(Path(path).read_bytes()))
    except (OSError, UnicodeDecodeError, json.JSONDecodeError) as error:
        raise InputError(f"Cannot read {path} ({error}). Give a file of fsslab {kind}.") from error


def copy_file(source: PathLike, path: PathLike) -> None:
    with atomic(path) as temporary:
        shutil.copyfile(source, temporary)


def save_tensors(path: PathLike, kind: str, tensors: Mapping[str, Tensor], record: Record, *, half: bool) -> None:
    """Write ``tensors`` and ``record`` as a safetensors file of format ``kind``, with a checksum of both."""
    stored = {
        name: (tensor.half() if half and tensor.is_floating_point() else tensor)
        .detach()
        .to("cpu", copy=True, memory_format=torch.contiguous_format)  # safetensors refuses tied weights
        for name, tensor in tensors.items()
    }
    record = json.loads(_stamped(kind, record))
    metadata = json.dumps(record | {"checksum": _compute_checksum(stored, record)})
    with atomic(path) as temporary:
        temporary.write_bytes(save(stored, metadata={"fsslab": metadata}))


def load_verified_tensors(path: PathLike, kind: str) -> dict[str, Tensor] | None:
    """Return the tensors at ``path``, or None unless fsslab wrote the file as ``kind`` and it is unmodified.

    Files of fsslab 0.1.0 have no checksum, and count as unmodified.
    """
    # PyTorch raises RuntimeError if another process deletes the file while it is being opened.
    with suppress(OSError, RuntimeError, SafetensorError, ValueError, LookupError, TypeError):
        tensors, record = _read_safetensors(Path(path))
        checksum = record.pop("checksum", None)
        if record["format"] == kind and checksum in (None, _compute_checksum(tensors, record)):
            return tensors
    return None


def load_training_record(path: PathLike) -> Record:
    """Return the ``training`` record of a checkpoint that fsslab wrote, without reading its tensors."""
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["fsslab"])["training"]


def load_tensors(path: PathLike, kind: str) -> tuple[dict[str, Tensor], Record]:
    """The tensors of a safetensors or PyTorch file, and its record. No code in the file is run.

    A published file's record holds at most its training ``args``. DataParallel's ``module.`` prefix is dropped.
    """
    path = Path(path)
    if not path.is_file():
        raise InputError(f"There is no checkpoint at {path}. Check the path.")
    try:
        if path.suffix == ".safetensors":
            tensors, record = _read_safetensors(path)
            record.pop("checksum", None)
            record = record and _checked(path, kind, record)
        else:
            tensors, record = _read_pytorch(path)
        return {name.removeprefix("module."): tensor.detach() for name, tensor in tensors.items()}, record
    except (
        SafetensorError,
        pickle.PickleError,
        RuntimeError,
        OSError,
        EOFError,
        AttributeError,
        LookupError,
    ) as error:
        raise InputError(
            f"{path} is not a readable checkpoint: it is damaged, or holds more than weights. "
            "Give a .safetensors file or a PyTorch state dict."
        ) from error


def _compute_checksum(tensors: Mapping[str, Tensor], record: Record) -> str:
    return digest([{name: hash_tensor(tensor) for name, tensor in tensors.items()}, record])


def _read_safetensors(path: Path) -> tuple[dict[str, Tensor], Record]:
    with safe_open(path, "pt") as file:
        record = (file.metadata() or {}).get("fsslab")
        tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
    return tensors, json.loads(record) if record else {}


def _read_pytorch(path: Path) -> tuple[dict[str, Tensor], Record]:
    # Published checkpoints keep their best scores, as NumPy numbers, beside the weights.
    scalar: Any = np.float64(0).__reduce__()[0]
    numbers: list[Any] = [np.dtype, np.dtypes.Float32DType, np.dtypes.Float64DType, scalar]
    with torch.serialization.safe_globals([*numbers, (scalar, "numpy.core.multiarray.scalar")]):
        stored = torch.load(path, map_location="cpu", weights_only=True)
    return stored.get("state_dict", stored), {"args": stored["args"]} if "args" in stored else {}


def _stamped(kind: str, record: Record) -> str:
    return json.dumps({"format": kind, "version": FORMAT_VERSIONS[kind], **record}, default=str)


def _checked(path: PathLike, kind: str, record: Any) -> Record:
    found = record.pop("format", None) if isinstance(record, dict) else None
    if found != kind:
        raise InputError(f"{path} has the format {found or 'unknown'!r}; the format {kind!r} is needed here.")
    if record.pop("version", 0) > FORMAT_VERSIONS[kind]:
        raise InputError(f"{path} was written by a newer fsslab. Upgrade fsslab to read it.")
    return record
