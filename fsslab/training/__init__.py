"""Training for both tasks. Runs live in the run store: a stopped one resumes, and a finished one is reused."""

import math
import shutil
import warnings
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fsslab import ranks
from fsslab.backbones.bank import load_bank
from fsslab.data.classification import ClassificationDataset
from fsslab.errors import InputError, call_with_options, require_choice
from fsslab.storage import PathLike, Record, copy_file
from fsslab.storage.run_store import recompute_runs
from fsslab.storage.serialization import load_training_record
from fsslab.training.classification import BackboneJob, BackboneRecipe
from fsslab.training.fptrans import TransformerJob, TransformerRecipe
from fsslab.training.fusion import build_bank
from fsslab.training.job import Job, source_splits
from fsslab.training.loop import FALLBACK_PREFIX, run, run_together
from fsslab.training.output import create_parent_directory, require_replaceable
from fsslab.training.segmentation import PATNetJob, PATNetRecipe, SegmentationJob, SegmentationRecipe
from fsslab.training.shot_loader import ShotLoader
from fsslab.training.urt import URTJob, URTRecipe

__all__ = ["BackboneRecipe", "SegmentationRecipe", "URTRecipe", "build_bank", "train", "train_urt", "train_variants"]

_SEGMENTERS: dict[str, tuple[Any, Any]] = {
    "dfn": (SegmentationJob, SegmentationRecipe),
    "patnet": (PATNetJob, PATNetRecipe),
    "fptrans": (TransformerJob, TransformerRecipe),
}


def train(
    data: Any,
    out: PathLike | None = None,
    *,
    validation: Any = None,
    force: bool = False,
    allow_background_only: bool = False,
    progress: bool = True,
    **options: Any,
) -> Path:
    """Train a segmentation head or a classification backbone, and give its checkpoint.

    Args:
        data: If it has splits and is not narrowed, its ``train`` split is used.
        out: A ``.safetensors`` file to copy the checkpoint to. It may replace only an unmodified checkpoint that
            fsslab wrote.
        validation: What chooses the best step. By default the ``val`` split; another domain is flagged in results.
        force: Train from the start, and replace the stored run.
        allow_background_only: Return a segmenter that predicts only background, instead of raising ``InputError``.
        progress: Whether to show a progress bar, and say when a run is reused or resumed.
        options: Those of a ``SegmentationRecipe`` or a ``BackboneRecipe``. For segmentation, ``method`` may be
            ``patnet`` or ``fptrans`` in place of ``dfn``.
    """
    job = _create_job(*source_splits(data, validation), options)
    return _run(job, out, force=force, progress=progress, allow_background_only=allow_background_only)


def train_variants(
    data: Any,
    variants: Mapping[str, Record],
    *,
    validation: Any = None,
    force: bool = False,
    progress: bool = True,
    timeout: float = math.inf,
    **options: Any,
) -> dict[str, Path]:
    """Train several models in lockstep. Each checkpoint is the one that ``train`` returns for the same options.

    HSNet, DFN and PATNet variants that see the same episodes share one backbone pass at each step.

    Args:
        data: As in ``train``.
        variants: Each variant's name, and the options that it overrides.
        validation: As in ``train``.
        force: As in ``train``.
        progress: As in ``train``.
        timeout: Seconds of training after which to save every variant's state and stop.
        options: The options of ``train`` that all variants share.

    Returns:
        Each variant's checkpoint, under its name. A variant that predicts only background is a result of the
        comparison, so it gets a warning and a note in its evaluations instead of an error.

    Raises:
        TimeoutError: If ``timeout`` passed first. The same call then resumes.
    """
    data, validation = source_splits(data, validation)
    jobs = [_create_job(data, validation, options | overrides) for overrides in variants.values()]
    loaders: dict[Hashable, ShotLoader] = {}
    for job in jobs:
        if isinstance(job, SegmentationJob):
            job.loader = loaders.setdefault((job.size, job.model.device), job.loader)
    with recompute_runs(force):
        checkpoints = dict(zip(variants, run_together(jobs, progress=progress, timeout=timeout), strict=True))
    for name, checkpoint in checkpoints.items():
        if _predicts_only_background(checkpoint):
            warnings.warn(f"The variant {name!r} predicts only background after training.", stacklevel=2)
    return checkpoints


def train_urt(
    bank: Any,
    datasets: Sequence[ClassificationDataset],
    out: PathLike | None = None,
    *,
    force: bool = False,
    progress: bool = True,
    **options: Any,
) -> Path:
    """Train attention over a bank, for ``classifier("urt", attention=...)``. ``options`` are a ``URTRecipe``'s."""
    recipe = call_with_options(URTRecipe, options)
    domains = [source_splits(data, None)[0] for data in datasets]
    job = URTJob(load_bank(bank, None, None, recipe.runtime), domains, recipe)
    return _run(job, out, force=force, progress=progress)


def _create_job(data: Any, validation: Any, options: Record) -> Job:
    if validation is not None and validation.task != data.task:
        raise InputError(f"{validation.name} cannot validate a model for {data.task}. Give a data set of that task.")
    if data.task == "segmentation":
        require_choice("method to train", method := options.pop("method", "dfn"), _SEGMENTERS)
        job, recipe = _SEGMENTERS[method]
        return job(data, validation, call_with_options(recipe, options))
    return BackboneJob([(data, validation)], call_with_options(BackboneRecipe, options))


def _run(job: Job, out: PathLike | None, *, force: bool, progress: bool, allow_background_only: bool = False) -> Path:
    output_path = None if out is None else Path(out)
    if output_path:
        if output_path.suffix != ".safetensors":
            raise InputError(f"A checkpoint's name ends in .safetensors, and {out} does not. Rename it.")
        require_replaceable(output_path, job.checkpoint_format)
        create_parent_directory(output_path)
    with recompute_runs(force):
        checkpoint = run(job, progress=progress, fallback_directory=output_path and output_path.parent)
    if not allow_background_only and _predicts_only_background(checkpoint):
        raise InputError(
            f"After {job.recipe.steps} steps on {job.datasets[0].name}, the model at {checkpoint} predicts only "
            "background. Train with loss='balanced', more `steps`, a larger `image_size` or a smaller `rho`, "
            "or pass allow_background_only=True to accept it."
        )
    if output_path is None:
        return checkpoint
    try:
        require_replaceable(output_path, job.checkpoint_format)  # it may have been created during training
    except InputError as error:
        raise InputError(f"{error} The trained checkpoint is at {checkpoint}.") from error
    copy_file(checkpoint, output_path)
    if checkpoint.parent.name.startswith(FALLBACK_PREFIX):
        ranks.gathered(None)  # waits until every rank has copied it
        shutil.rmtree(checkpoint.parent, ignore_errors=True)
    return output_path


def _predicts_only_background(checkpoint: Path) -> bool:
    return load_training_record(checkpoint).get("predicts_only_background", False)
