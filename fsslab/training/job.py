"""What the training loop needs to know about a task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import nn

from fsslab import ranks
from fsslab.data.dataset import Dataset
from fsslab.optim.passes import Loss, Stepper
from fsslab.storage import Record
from fsslab.training.recipe import Recipe


class Job(ABC):
    """A model, its optimiser and its data.

    Attributes:
        record: Whatever determines the result and is fit to be stored in the checkpoint.
        datasets: Those that are read, for training or validation. Editing one starts a new run.
        checkpoint_format: The format of the file that ``save`` writes.
        may_keep_start: Whether the model is of use as it starts, and so is validated before the first step too.
    """

    model: nn.Module
    recipe: Recipe
    record: Record
    datasets: list[Dataset]
    checkpoint_format: ClassVar[str]
    may_keep_start = False

    def __cache_key__(self) -> Any:
        """Return what determines the trained weights. A dataset's name comes from its path, and is left out."""
        settings = {name: value for name, value in self.record.items() if name not in ("data", "validation")}
        return settings | {"selected_on": bool(settings.get("selected_on"))}, self.model, self.datasets

    @property
    def divisible(self) -> bool:
        """Whether ranks can share a step. Its ``losses`` are then those of this rank's share of the batch."""
        return self.recipe.batch_size >= ranks.size()

    @property
    def waits_for_side_stream(self) -> bool:
        """Whether ``losses`` starts background work that the step waits for. Other jobs then step first."""
        return False

    @abstractmethod
    def new_optimiser(self) -> Stepper: ...

    @abstractmethod
    def losses(self, step: int) -> list[Loss]:
        """The micro-batches of a step. They depend on the step's number alone, which makes resuming exact."""

    @abstractmethod
    def validate(self) -> float | None:
        """A score in percent, or None if there is nothing to validate on."""

    @abstractmethod
    def save(self, path: Path, training: Record) -> None: ...

    def diagnose(self) -> Record:
        """Return what the checkpoint's training record should say about the final weights."""
        return {}

    @property
    def domain_names(self) -> list[str]:
        """The dataset names by which later evaluations find the domains that trained the checkpoint."""
        return []


def batch_indices(samples: int, batch_size: int, step: int, seed: int) -> list[int]:
    """A step's part of an endless series of shuffled epochs."""
    positions = range(step * batch_size, (step + 1) * batch_size)
    return [int(_epoch(samples, seed, position // samples)[position % samples]) for position in positions]


def source_splits[D: Dataset](data: D, validation: D | None) -> tuple[D, D | None]:
    """A whole data set trains on its ``train`` split and validates on its ``val`` one, never on ``test``."""
    data.refresh()
    if data.split is None and data.splits.keys() & {"train", "val", "test"}:
        data = data.narrow("train")
    if validation is None and data.split == "train" and "val" in data.splits:
        validation = data.narrow("val")
    return data, validation


def validation_record(sources: Sequence[Dataset], checks: Sequence[Dataset]) -> Record:
    """``selected_on`` names the domains other than the sources that chose the checkpoint."""
    targets = {data.name for data in checks} - {data.name for data in sources}
    return {"validation": [data.record for data in checks], "selected_on": sorted(targets)}


@lru_cache(maxsize=16)
def _epoch(samples: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(samples)
