"""Which data a study runs on."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fsslab.data import Episodes, load_dataset
from fsslab.data.dataset import SPLITS
from fsslab.data.loading import data_folder, expand, find_datasets
from fsslab.data.segmentation.synthetic import SOURCE, TARGETS
from fsslab.errors import InputError, call_with_options

BENCHMARK_TARGETS = "fss", "deepglobe", "isic", "lung"
BENCHMARK_SOURCE = "voc"
SOURCE_DOMAINS = BENCHMARK_SOURCE, SOURCE


def load_domains(sources: Iterable[str | Path], task: str | None, **options: Any) -> list[Any]:
    """Data sets by folder or name. A folder that holds several of the task's data sets stands for all of them."""
    if options.keys() & {"format", "images", "masks"}:  # they describe the source itself, so nothing is detected
        return [load_dataset(source, **options) for source in sources]
    return [load_dataset(path, **options) for source in sources for path in expand(source, task)]


def training_domains(datasets: Iterable[Any]) -> list[Any]:
    if not (found := [data for data in datasets if "train" in data.splits]):
        raise InputError("None of the data sets has a train split. Add its split file, or `train` and `test` folders.")
    return found


def load_installed_datasets(task: str) -> dict[str, Any] | None:
    """Return the datasets of ``task`` in ``FSSLAB_DATA`` by name, or None if that variable is not set."""
    if not (directory := data_folder()):
        return None
    if not directory.is_dir():
        raise InputError(f"FSSLAB_DATA={directory} is not a directory. Correct it, or unset it to use synthetic data.")
    datasets: dict[str, Any] = {}
    paths: dict[str, Path] = {}
    for path in find_datasets(directory, task):
        dataset = load_dataset(path)
        if paths.setdefault(dataset.name, path) != path:
            raise InputError(f"{paths[dataset.name]} and {path} are both {dataset.name}. Keep one in FSSLAB_DATA.")
        datasets[dataset.name] = dataset
    return datasets


def create_missing_data_error(description: str) -> InputError:
    return InputError(
        f"FSSLAB_DATA={data_folder()} lacks {description}. Add the data, or unset FSSLAB_DATA to use synthetic data."
    )


def load_segmentation_domains(preset: str) -> tuple[Any | None, list[Any]]:
    """Return the benchmark's source, or None if it is missing, and the targets that are present.

    They are synthetic only at the ``smoke`` preset, or if ``FSSLAB_DATA`` is not set.
    """
    datasets = None if preset == "smoke" else load_installed_datasets("segmentation")
    if datasets is None:
        return load_dataset(SOURCE), [load_dataset(name) for name in TARGETS]
    return datasets.get(BENCHMARK_SOURCE), [datasets[name] for name in BENCHMARK_TARGETS if name in datasets]


def require_paper_domains(datasets: Sequence[Any], expected_names: Iterable[str]) -> None:
    """Raise ``InputError`` if one of ``datasets`` is synthetic or lacks its benchmark split, or a name is missing."""
    if synthetic_names := [dataset.name for dataset in datasets if dataset.synthetic]:
        raise InputError(
            f"preset='paper' needs the real datasets; got synthetic {', '.join(synthetic_names)}. "
            "Set FSSLAB_DATA to their directory."
        )
    names = {dataset.name for dataset in datasets}
    if missing_names := [name for name in expected_names if name not in names]:
        raise InputError(
            f"preset='paper' needs {', '.join(missing_names)}, which FSSLAB_DATA={data_folder()} lacks. "
            "Add the data, or use preset='laptop'."
        )
    for dataset in datasets:
        if dataset.benchmark_split not in (None, *dataset.splits):
            raise InputError(
                f"preset='paper' needs the {dataset.benchmark_split!r} split of {dataset.name}. "
                + " ".join(dataset.off_protocol)
            )


def held_out(data: Any) -> Any:
    """Return the split to evaluate on, or ``data`` itself if it is already a split or has no such split.

    That is its benchmark's split, else ``test``. Beside ``train``, it is else ``val``, else the only other split.
    """
    if data.split is not None:
        return data
    candidates = [data.benchmark_split, "test"]
    if "train" in data.splits:
        other_splits = [split for split in data.splits if split not in SPLITS]
        candidates += ["val", *other_splits[:1]]
        if len(other_splits) > 1 and data.splits.keys().isdisjoint({"val", "test"}):
            raise InputError(f"{data.name} could be evaluated on {' or '.join(other_splits)}. Pass `split`.")
    return next((data.narrow(split) for split in candidates if split in data.splits), data)


def draw_episodes(datasets: Iterable[Any], **sampler: Any) -> tuple[list[Episodes], list[str]]:
    """Episodes of each data set's held-out part, and for each that is too small for them, the reason."""
    drawn, passed_over = [], []
    for data in datasets:
        try:
            drawn.append(call_with_options(held_out(data).episodes, sampler))
        except InputError as error:
            passed_over.append(str(error))
    if not drawn:
        raise InputError(" ".join(dict.fromkeys(passed_over)) or "There are no data sets. Give at least one.")
    return drawn, passed_over
