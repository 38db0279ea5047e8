"""Building a bank: FlatFSL's ways of fusing several training domains."""

import filecmp
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fsslab.backbones.architectures import FIELD_RESNET, FROM_SCRATCH
from fsslab.backbones.bank import DEFAULT_BACKBONE, GENERAL_DOMAIN, save_bank
from fsslab.backbones.embedder import Embedder, is_checkpoint
from fsslab.data.classification import ClassificationDataset
from fsslab.errors import InputError, call_with_options, require_choice
from fsslab.storage import PathLike, Record, load_json
from fsslab.storage.cache_entries import PRIVATE_FILE_MODE
from fsslab.storage.run_store import open_run, recompute_runs
from fsslab.training.classification import BackboneJob, BackboneRecipe, Domain
from fsslab.training.distillation import DistillationJob
from fsslab.training.job import source_splits
from fsslab.training.loop import FALLBACK_PREFIX, run, seconds_per_step
from fsslab.training.output import create_parent_directory, require_replaceable
from fsslab.training.presets import stage_settings, weighting

FUSIONS = ("none", "finetune", "lora", "distill")


def build_bank(
    datasets: Sequence[ClassificationDataset],
    out: PathLike | None = None,
    *,
    base: PathLike | None = None,
    fusion: str = "finetune",
    objective: str = "sam",
    preset: str = "laptop",
    force: bool = False,
    progress: bool = True,
    **options: Any,
) -> Path:
    """Train a bank over the data sets' ``train`` splits, and give its folder, for ``classifier(checkpoint=...)``.

    Args:
        base: A timm name or a checkpoint. One with no weights (``resnet18-84``, or any with ``pretrained=False``) is
            first trained on ImageNet, or on the first data set. By default ``resnet18-84`` for the ``paper``
            preset, and else ``resnet18.a1_in1k``.
        fusion: ``none`` trains each domain from scratch; ``finetune`` and ``lora`` tune the base on each. A domain
            that trained the base keeps the base. ``distill`` makes one student from the base and a teacher for
            each domain, fine-tuned if the base has weights.
        force: Train every member from the start, and replace the stored runs.
        options: Those of a ``BackboneRecipe``, in place of the preset's.
    """
    require_choice("fusion", fusion, FUSIONS)
    names = [data.name for data in datasets]
    if not names or len(set(names)) < len(names) or any(data.task != "classification" for data in datasets):
        raise InputError(f"A bank needs classification data sets with distinct names, and these are {names}.")
    domains = [source_splits(data, None) for data in sorted(datasets, key=lambda data: data.name != GENERAL_DOMAIN)]
    base = base or (FIELD_RESNET if preset == "paper" else DEFAULT_BACKBONE)
    builder = _Builder(domains, base, objective, preset, progress, options)
    if out:
        _require_replaceable_bank(Path(out), ["universal"] if fusion == "distill" else names, base)
    members: dict[str, PathLike]
    with recompute_runs(force):
        if fusion == "distill":
            teaching = replace(builder, options=options | {"keep_start": False})  # a teacher needs its trained head
            members = {"universal": builder.student(teaching.members("none" if builder.untrained else "finetune"))}
        else:
            members = builder.members(fusion)
    record = {"fusion": fusion, "objective": objective, "preset": preset}
    return save_bank(out, members, record) if out else _store_bank(members, record)


def _require_replaceable_bank(directory: Path, member_names: list[str], base: PathLike) -> None:
    index_path = directory / "bank.json"
    if index_path.exists():
        try:
            load_json(index_path, "bank")
        except InputError as error:
            raise InputError(f"{index_path} exists, and fsslab did not write it. Pass another `out`.") from error
    for name in member_names:
        path = directory / f"{name}.safetensors"
        is_copy_of_base = path.exists() and is_checkpoint(base) and filecmp.cmp(path, base, shallow=False)
        if not is_copy_of_base:
            require_replaceable(path, "backbone")
    create_parent_directory(index_path)


def _store_bank(members: dict[str, PathLike], record: Record) -> Path:
    """Copy the members to the run store, which repairs a damaged bank, or else to a temporary directory."""
    paths = {name: Path(path) for name, path in members.items()}
    if directory := open_run("bank", ", ".join(members), [save_bank, record, paths]).directory:
        with suppress(OSError):
            for path in save_bank(directory, members, record).iterdir():
                path.chmod(PRIVATE_FILE_MODE)
            return directory
    return save_bank(tempfile.mkdtemp(prefix=FALLBACK_PREFIX), members, record)


@dataclass
class _Builder:
    domains: list[Domain]
    base: PathLike
    objective: str
    preset: str
    progress: bool
    options: dict[str, Any]

    @property
    def untrained(self) -> bool:
        return self.base in FROM_SCRATCH or not (is_checkpoint(self.base) or self.options.get("pretrained", True))

    def members(self, fusion: str) -> dict[str, PathLike]:
        base = self.base
        if self.untrained:
            (base,) = self._train(self.domains[:1], "none", _origin(base)).values()
        start = call_with_options(BackboneRecipe, self.options | _origin(base)).starting_backbone()
        scratch = {"backbone": start.architecture, "image_size": start.preprocessing.size, "pretrained": False}
        new = [domain for domain in self.domains if domain[0].name not in start.trained_on]
        trained = self._train(new, fusion, scratch if fusion == "none" else _origin(base))
        return {data.name: trained.get(data.name, base) for data, _ in self.domains}

    def student(self, members: dict[str, PathLike]) -> Path:
        recipe = self._recipe("distill", self.domains[0], _origin(self.base))
        teachers = [Embedder.load(path, None, None, recipe.runtime) for path in members.values()]
        weightings = [weighting(self.preset, name) for name in members]
        self._announce([recipe] * sum(w.share for w in weightings))
        return run(DistillationJob(self.domains, recipe, teachers, weightings), progress=self.progress)

    def _train(self, domains: list[Domain], fusion: str, origin: dict[str, Any]) -> dict[str, PathLike]:
        recipes = [self._recipe(fusion, domain, origin) for domain in domains]
        self._announce(recipes)
        return {
            domain[0].name: run(BackboneJob([domain], recipe), progress=self.progress)
            for domain, recipe in zip(domains, recipes, strict=True)
        }

    def _recipe(self, fusion: str, domain: Domain, origin: dict[str, Any]) -> BackboneRecipe:
        settings = stage_settings(self.preset, fusion, self.objective, domain[0].name)
        return call_with_options(BackboneRecipe, settings | self.options | origin)

    def _announce(self, recipes: list[BackboneRecipe]) -> None:
        """For the paper's sizes, say before each stage how long it will take, from a few timed steps."""
        if self.preset != "paper" or not self.progress or not recipes:
            return
        seconds = seconds_per_step(BackboneJob([(self.domains[0][0], None)], replace(recipes[0], steps=4)))
        images = sum(recipe.steps * recipe.batch_size for recipe in recipes)
        hours = seconds / recipes[0].batch_size * images / 3600
        print(
            f"This stage trains on {images:,} images and will take about {hours:.1f} hours, less what is stored.",
            file=sys.stderr,
        )


def _origin(start: PathLike) -> dict[str, Any]:
    return {"init" if is_checkpoint(start) else "backbone": start}
