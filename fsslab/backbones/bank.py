"""A bank: the backbones that a classifier chooses among or combines."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fsslab.backbones.embedder import Embedder, is_checkpoint
from fsslab.data.images import Size
from fsslab.errors import InputError
from fsslab.runtime import Runtime
from fsslab.storage import PathLike, Record, copy_file, load_json, save_json

Bank = dict[str, Embedder]
"""Backbones by name. The first is the most general, and is used when none can be chosen."""

DEFAULT_BACKBONE = "resnet18.a1_in1k"
GENERAL_DOMAIN = "ilsvrc_2012"
_INDEX = "bank.json"


def save_bank(folder: PathLike, members: Mapping[str, PathLike], record: Record) -> Path:
    folder = Path(folder)
    files = {name: f"{name}.safetensors" for name in members}
    for name, checkpoint in members.items():
        copy_file(checkpoint, folder / files[name])
    save_json(folder / _INDEX, "bank", record | {"members": files})
    return folder


def load_bank(backbone: Any, checkpoint: Any, image_size: int | Size | None, runtime: Runtime) -> Bank:
    """Each of ``backbone`` and ``checkpoint`` is one source, or a list or dictionary of them.

    A source is a timm name, a module, a checkpoint, a bank's folder, or a folder of published
    ``<name>/model_best.pth.tar`` files. Given a checkpoint, ``backbone`` only names its architecture.
    """
    stored = checkpoint is not None
    sources = _named(checkpoint if stored else DEFAULT_BACKBONE if backbone is None else backbone)
    bank = {
        name: Embedder.load(source, backbone if stored else None, image_size, runtime)
        if stored or is_checkpoint(source)
        else Embedder.create(source, image_size, runtime)
        for name, source in sources.items()
    }
    return dict(sorted(bank.items(), key=lambda member: home_domain(member[1]) != GENERAL_DOMAIN))


def home_domain(member: Embedder) -> str | None:
    """The domain that trained a backbone last."""
    return next(reversed(member.trained_on), None)


def _named(sources: Any) -> dict[str, Any]:
    if isinstance(sources, list | tuple):
        names = [_name(source) for source in sources]
        distinct = len(set(names)) == len(names)
        sources = {
            name if distinct else f"{name}-{i}": s for i, (name, s) in enumerate(zip(names, sources, strict=True))
        }
    elif is_checkpoint(sources) and Path(sources).is_dir():
        sources = bank_members(Path(sources))
    elif not isinstance(sources, Mapping):
        sources = {_name(sources): sources}
    if not sources:
        raise InputError("No backbone was given. Name at least one.")
    return dict(sources)


def _name(source: Any) -> str:
    if is_checkpoint(source):
        return Path(source).parent.name if Path(source).name.startswith("model_best") else Path(source).stem
    return source if isinstance(source, str) else type(source).__name__


def bank_members(folder: Path) -> dict[str, Path]:
    if (folder / _INDEX).exists():
        return {name: folder / file for name, file in load_json(folder / _INDEX, "bank")["members"].items()}
    published = sorted(folder.glob("model_best.pth.tar")) or sorted(folder.glob("*-net/model_best.pth.tar"))
    if not published:
        raise InputError(f"{folder} is no bank: it has no {_INDEX} and no published checkpoints. Check the path.")
    return {file.parent.name: file for file in sorted(published, key=lambda file: "imagenet" not in file.parent.name)}
