"""Matching images with their masks by name."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from fsslab.errors import InputError
from fsslab.progress import track
from fsslab.storage.cache_entries import get_cache_directory, load_or_compute_json
from fsslab.storage.cache_keys import create_cache_key
from fsslab.storage.hashing import get_file_status

Pairs = dict[str, tuple[Path, Path]]
LeftOut = dict[str, list[str]]


def by_stem(files: Iterable[Path], suffix: str = "") -> dict[str, Path]:
    """Files under their names, less the extension and an optional ``suffix``."""
    found: dict[str, Path] = {}
    for file in files:
        if (first := found.setdefault(file.stem.removesuffix(suffix), file)) != file:
            raise InputError(f"{first} and {file} stand for the same sample. Remove one of them.")
    return found


def match(images: dict[str, Path], masks: dict[str, Path], root: Path) -> tuple[Pairs, LeftOut]:
    pairs = {name: (images[name], masks[name]) for name in sorted(images.keys() & masks.keys())}
    if not pairs:
        raise InputError(
            f"None of the {len(images)} images under {root} has one of its {len(masks)} masks. "
            "Download both, and keep the files' names."
        )
    return pairs, {
        "image without a mask": sorted(images.keys() - pairs.keys()),
        "mask without an image": sorted(masks.keys() - pairs.keys()),
    }


def survey(kind: str, masks: list[Path], describe: Callable[[Path], Any]) -> list[Any]:
    """``describe`` of every mask. The answers stay in the cache until a mask or the code changes."""
    key = create_cache_key([get_file_status(masks).signature, describe])
    file = get_cache_directory() / "surveys" / f"{kind}-{key}.json"
    return load_or_compute_json(file, lambda: [describe(mask) for mask in track(masks, f"Reading {kind} masks")])
