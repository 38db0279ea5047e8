"""The interface through which a method predicts several tasks at once."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeGuard, runtime_checkable

import numpy as np

_FIT_NAMES = frozenset({"fit", "_fit"})


class SegmentationTask(NamedTuple):
    """The part of a segmentation episode that a method may see: the support set and the query image."""

    images: list[Any]
    masks: list[Any]
    query: np.ndarray


class ClassificationTask(NamedTuple):
    """The part of a classification episode that a method may see: the support set and the query images."""

    images: list[Any]
    labels: list[Any]
    queries: list[np.ndarray]


class LabelPrediction(NamedTuple):
    """One label for each query of a task, and the diagnostics that its row of the results keeps."""

    labels: list[Any]
    details: dict[str, Any]


@runtime_checkable
class BatchedMethod(Protocol):
    """A method that, besides ``fit``, can fit and predict several independent tasks in one call."""

    def get_episode_batch_size(self, support_count: int) -> int:
        """Return how many tasks of at most ``support_count`` support images to pass to ``predict_batch``."""

    def predict_batch(self, tasks: Sequence[Any]) -> list[Any]:
        """Predict each task's queries from that task's support set alone.

        Args:
            tasks: ``SegmentationTask`` values whose images all have one size, or ``ClassificationTask`` values.

        Returns:
            For each segmentation task, a (height, width) bool mask. For each classification task, a list of labels
            or a ``LabelPrediction``.
        """


def is_batched_method(method: object) -> TypeGuard[BatchedMethod]:
    """Return whether ``method.predict_batch`` may be called in place of ``fit`` and ``predict``.

    It may not if a subclass or the instance overrides ``fit`` or ``_fit`` and inherits ``predict_batch``, which would
    skip the override.
    """
    if not isinstance(method, BatchedMethod):
        return False
    for owner in (method, *type(method).__mro__):
        names = getattr(owner, "__dict__", {}).keys()
        if "predict_batch" in names:
            return True
        if names & _FIT_NAMES:
            return False
    return False
