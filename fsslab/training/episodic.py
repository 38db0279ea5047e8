"""What the source training of every segmenter shares: episodes, validation, and what SAM perturbs."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from fsslab.data.dataset import Item
from fsslab.data.images import Size
from fsslab.data.segmentation.dataset import SegmentationDataset
from fsslab.errors import InputError, require_choice
from fsslab.evaluation import evaluate
from fsslab.optim import Ball, SingularValues
from fsslab.optim.perturbations import Perturbation
from fsslab.ranks import share
from fsslab.segmentation.adapters import AdapterSpec
from fsslab.storage import Record
from fsslab.training.job import Job, batch_indices, validation_record
from fsslab.training.recipe import Recipe

MIN_DIAGNOSED_STEPS = 20
"""A shorter run is a trial of the pipeline, which is not expected to learn."""
_DIAGNOSIS_EPISODE_COUNT = 8
_MIN_FOREGROUND_RECALL = 0.01


@dataclass(frozen=True, kw_only=True)
class EpisodicRecipe(Recipe):
    """How to train on episodes.

    Attributes:
        adapter: An ``AdapterSpec`` or what it parses; ``"none"`` trains the plain network.
        sam: What SAM perturbs: ``none``, the whole ``model``, the ``dfn``, or its singular values (``svn``).
            By default ``svn`` if there are adapters.
        init: A checkpoint to start from. Its adapters are kept if they are of the same kind.
    """

    steps: int = 2000
    lr: float = 1e-3
    schedule: str = "constant"
    adapter: AdapterSpec | dict[str, Any] | str | None = "dfn"
    sam: str | None = None
    rho: float = 0.5
    backbone: str | None = None


class EpisodicJob(Job):
    def __init__(
        self, data: SegmentationDataset, validation: Any, recipe: EpisodicRecipe, size: Size, shots: int = 1
    ) -> None:
        spec = AdapterSpec.parse(recipe.adapter)
        sam = recipe.sam or ("svn" if spec else "none")
        require_choice("sam", sam, ("none", "model", "dfn", "svn"))
        if sam in ("dfn", "svn") and not spec:
            raise InputError(f"sam={sam!r} perturbs adapters, and there are none. Use sam='model' or 'none'.")
        data.require_shots(shots)
        validation = validation if recipe.validate_every else None
        self.data, self.recipe, self.items, self.size, self.shots = data, recipe, data.items(), size, shots
        self.episodes = (
            validation.episodes(shots, recipe.validation_episodes, recipe.seed, shuffle=False) if validation else None
        )
        self.datasets = [data, validation] if validation else [data]
        self.model, start = self._start(spec)
        self.perturbation = _perturbation(self.model, sam, recipe.rho)
        resolved = {"sam": sam, "data": data.record} | start
        self.record = recipe.record | resolved | validation_record([data], self.datasets[1:])

    def episodes_of(self, step: int) -> Sequence[tuple[Item, ...]]:
        """This rank's: each one's query, and then its supports."""
        if self.record["device"] != "cpu":
            self._read_ahead(chain(*self._drawn(step + 2)))
        return self._drawn(step)

    def validate(self) -> float | None:
        return evaluate(self._method(), self.episodes, size=self.size, progress=False).score if self.episodes else None

    def diagnose(self) -> Record:
        """Report whether the model misses practically all of the foreground in episodes of its own training data."""
        if self.recipe.steps < MIN_DIAGNOSED_STEPS:
            return {}
        episodes = self.data.episodes(self.shots, _DIAGNOSIS_EPISODE_COUNT, self.recipe.seed)
        areas = evaluate(self._method(), episodes, size=self.size, progress=False).table
        foreground_area = sum(int((self.data.load(episode.query[0], self.size)[1] == 1).sum()) for episode in episodes)
        return {"predicts_only_background": int(areas["intersection"].sum()) < _MIN_FOREGROUND_RECALL * foreground_area}

    def _read_ahead(self, items: Iterable[Item]) -> None:
        self.data.read_ahead(items, self.size)

    def _drawn(self, step: int) -> Sequence[tuple[Item, ...]]:
        recipe, random = self.recipe, np.random.default_rng([self.recipe.seed, 1, step])
        queries = [self.items[i] for i in batch_indices(len(self.items), recipe.batch_size, step, recipe.seed)]
        return share([(query, *self.data.supports(query, self.shots, random)) for query in queries])

    @abstractmethod
    def _start(self, spec: AdapterSpec | None) -> tuple[Any, Record]:
        """The network, and what determines its first weights."""

    @abstractmethod
    def _method(self) -> Any:
        """The network as it stands, with no fine-tuning."""


def _perturbation(network: Any, sam: str, rho: float) -> Perturbation | None:
    if sam == "svn":
        return SingularValues(network.adapters.parameters(), rho)
    return None if sam == "none" else Ball((network if sam == "model" else network.adapters).parameters(), rho)
