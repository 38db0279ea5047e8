"""From a folder or a name to a data set."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from fsslab.data import classification, segmentation
from fsslab.data.dataset import Dataset
from fsslab.data.listing import subfolders
from fsslab.data.segmentation.fss import FSS1000
from fsslab.data.segmentation.own import ANNOTATION_FORMATS, OwnData
from fsslab.data.split_names import detect_splits
from fsslab.errors import InputError, call_with_options, require_choice

SAMPLES: dict[str, Callable[..., Dataset]] = {**segmentation.SAMPLES, **classification.SAMPLES}

FORMATS = ("segmentation", *ANNOTATION_FORMATS, *segmentation.LAYOUTS, "classification", *classification.LAYOUTS)

_MOST_LEVELS, _MOST_BRANCHES = 2, 12


def load_dataset(source: Any, *, split: str | None = None, format: str | None = None, **options: Any) -> Any:
    """Everything that is present in a data set, or one ``split`` of it.

    Args:
        source: A folder, whose layout is recognised; a folder's name in ``FSSLAB_DATA``; a COCO file; the name
            of a built-in domain; or a torchvision data set.
        format: One of ``FORMATS``, to override the detection of a directory's layout.
        options: Those of the layout, such as ``fold=`` for VOC or ``class_table=`` for ISIC.
    """
    is_path = isinstance(source, str | os.PathLike)
    if format is not None:
        require_choice("format", format, FORMATS)
        if not is_path:
            raise InputError(f"`format` applies to a directory or an annotation file; got {type(source).__name__}.")
        loader, root = _select_loader(_locate(Path(source).expanduser()), format)
        data = Dataset.load_refreshable(partial(call_with_options, loader, options, root))
    elif not is_path:
        data = call_with_options(classification.from_torchvision, options, source)
    elif source in SAMPLES:
        data = call_with_options(SAMPLES[str(source)], options)
    else:
        root = _locate(Path(source).expanduser())
        loader, root = (OwnData, root) if options.keys() & {"images", "masks"} else _recognise(root)
        data = Dataset.load_refreshable(partial(call_with_options, loader, options, root))
    return data.narrow(split) if split else data


def data_folder() -> Path | None:
    folder = os.environ.get("FSSLAB_DATA")
    return Path(folder).expanduser() if folder else None


def find_datasets(folder: Path, task: str) -> list[Path]:
    """The data sets of a task that lie side by side in a folder, or in its subfolder named after the task."""
    folder = folder / task if (folder / task).is_dir() else folder
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}. Check the path.")
    found = []
    for path in subfolders(folder):
        if roots := _segmentation_roots(path):
            found += [root for _, root in roots if task == "segmentation"]
            continue
        with suppress(InputError):  # what is ambiguous is explained when it is asked for by name
            if (loader := _other_loader(path)) and (loader is OwnData) == (task == "segmentation"):
                found.append(path)
    return found


def expand(source: str | Path, task: str | None) -> list[Any]:
    """A folder's data sets of a task, or else the source itself. With no task, segmentation's if it has any."""
    if source in SAMPLES:
        return [source]
    root = _locate(Path(source).expanduser())
    whole = root.is_file() or segmentation.find_loader(root) or (not _segmentation_roots(root) and _other_loader(root))
    found = (find_datasets(root, one) for one in ([task] if task else ["segmentation", "classification"]))
    return [root] if whole else next(filter(None, found), [root])


def _locate(path: Path) -> Path:
    shelf = data_folder()
    for candidate in [path, *([shelf / path] if shelf else [])]:
        if candidate.is_dir() or (candidate.is_file() and candidate.suffix.lower() == ".json"):
            return Path(os.path.normpath(candidate.absolute()))  # a link keeps its name, which may be the data set's
    location = f", here or in FSSLAB_DATA={shelf}" if shelf and not path.is_absolute() else ""
    raise InputError(f"There is no folder {path}{location}. Give a data set's folder, or one of: {', '.join(SAMPLES)}.")


def _select_loader(root: Path, format_name: str) -> tuple[Callable[..., Dataset], Path]:
    """Return the loader for ``format_name``, and the path to pass to it."""
    if format_name in ANNOTATION_FORMATS:
        return partial(OwnData, format=format_name), root
    if root.is_file():
        if format_name != "segmentation":
            raise InputError(f"format={format_name!r} needs a directory, and {root} is a file.")
        return OwnData, root
    if format_name != "segmentation" and format_name not in segmentation.LAYOUTS:
        return classification.get_format_loader(root, format_name), root
    roots = _segmentation_roots(root, None if format_name == "segmentation" else format_name)
    if len(roots) == 1:
        return roots[0]
    if format_name in ("segmentation", "fss"):  # FSS-1000's detection is a heuristic, unlike that of the others
        return OwnData if format_name == "segmentation" else FSS1000, root
    raise InputError(f"{root} contains {len(roots)} datasets of format={format_name!r}. Pass the directory of one.")


def _recognise(root: Path) -> tuple[Callable[..., Dataset], Path]:
    if root.is_file():
        return OwnData, root
    roots = _segmentation_roots(root)
    if len(roots) == 1:
        return roots[0]
    if not roots and (loader := _other_loader(root)):
        return loader, root
    if inside := find_datasets(root, "segmentation") + find_datasets(root, "classification") or [p for _, p in roots]:
        names = ", ".join(str(path.relative_to(root)) for path in inside)
        raise InputError(f"{root} is no data set itself, but holds some: {names}. Give one of those folders.")
    raise InputError(
        f"{root} is in no layout that fsslab knows. Give a folder of images with their masks or with COCO or "
        "LabelMe files, a folder that has a folder of images for each class, or a benchmark's download. "
        "Pass `format` to override detection."
    )


def _other_loader(root: Path) -> Callable[..., Dataset] | None:
    """A download may contain masks. Annotations take precedence over class directories, unless they have no shapes."""
    return (
        classification.find_loader(root, downloads_only=True)
        or (OwnData if OwnData.recognises(root) else None)
        or classification.find_loader(root)
        or (OwnData if OwnData.recognises(root, require_outlines=False) else None)
    )


def _is_custom_split(loader: Callable[..., Dataset], directory: Path) -> bool:
    """Return whether ``directory`` only resembles FSS-1000, which has no split directories."""
    return loader is FSS1000 and bool(detect_splits([path.name for path in subfolders(directory.parent)]))


def _segmentation_roots(root: Path, format_name: str | None = None) -> list[tuple[Callable[..., Dataset], Path]]:
    """The shallowest layouts at or below a folder, since archives unpack into folders of their own."""
    level = [root]
    for _ in range(_MOST_LEVELS + 1):
        layouts = [(loader, path) for path in level if (loader := segmentation.find_loader(path, format_name))]
        if matches := [entry for entry in layouts if entry[1] == root or not _is_custom_split(*entry)]:
            return list(matches)
        level = [child for path in level if len(children := subfolders(path)) <= _MOST_BRANCHES for child in children]
    return []
