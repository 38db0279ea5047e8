"""Loading, predicting and scoring one episode. A method receives only pixels, so no path reveals a query's label."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fsslab.data.dataset import Item
from fsslab.data.episodes import Episode
from fsslab.data.images import Size
from fsslab.errors import InputError
from fsslab.protocols import ClassificationTask, LabelPrediction, SegmentationTask
from fsslab.storage import Record


class LoadedEpisode(NamedTuple):
    """The ``task`` that a method receives, and the ``target`` that it must not: the query mask or the query labels."""

    task: SegmentationTask | ClassificationTask
    target: Any


def load_episode(
    data: Any, episode: Episode, size: Size | None, load_image: Callable[[Item], np.ndarray] | None = None
) -> LoadedEpisode:
    """Read an episode's images, as copies that a method may modify.

    Segmentation images are resized to ``size``. Classification images come from ``load_image``, or else ``data.image``.
    """
    if data.task == "segmentation":
        supports = [data.load(item, size) for item in episode.support]
        query, query_mask = data.load(episode.query[0], size)
        images = [image.copy() for image, _ in supports]
        masks = [mask == 1 for _, mask in supports]
        return LoadedEpisode(SegmentationTask(images, masks, query.copy()), query_mask)
    load_image = load_image or data.image
    images = [load_image(item).copy() for item in episode.support]
    labels = [item.label for item in episode.support]
    queries = [load_image(item).copy() for item in episode.query]
    return LoadedEpisode(ClassificationTask(images, labels, queries), [item.label for item in episode.query])


def predict_task(method: Any, task: SegmentationTask | ClassificationTask) -> Any:
    """Call ``fit`` and ``predict``, and return what ``BatchedMethod.predict_batch`` would for this task."""
    if isinstance(task, SegmentationTask):
        return method.fit(task.images, task.masks).predict(task.query)
    predictor = method.fit(task.images, task.labels)
    return LabelPrediction(list(predictor.predict(task.queries)), getattr(predictor, "details", {}))


def predict_episode(method: Any, data: Any, episode: Episode, size: Size | None) -> Any:
    """Return the validated prediction for an episode: a (height, width) bool mask, or a list of labels."""
    task, target = load_episode(data, episode, size)
    prediction = predict_task(method, task)
    if isinstance(task, SegmentationTask):
        return _validate_mask(prediction, target.shape)
    return _validate_labels(prediction, len(target)).labels


def score_segmentation(prediction: Any, target: np.ndarray, episode: Episode) -> Record:
    """Return an episode's row of the results, from its predicted mask and its (height, width) ``target``."""
    (query,) = episode.query
    areas = overlap(_validate_mask(prediction, target.shape), target)
    return {"class": query.label, "query": query.name, "shots": len(episode.support)} | areas


def score_classification(prediction: Any, target: list[Any], episode: Episode) -> Record:
    """Return an episode's row of the results, from its predicted labels and the ``target`` labels."""
    labels, details = _validate_labels(prediction, len(target))
    correct_count = sum(bool(label == expected) for label, expected in zip(labels, target, strict=True))
    sizes = {
        "ways": len({item.label for item in episode.support}),
        "supports": len(episode.support),
        "queries": len(labels),
    }
    return sizes | {"accuracy": correct_count / len(labels)} | details


def overlap(prediction: np.ndarray, target: np.ndarray) -> Record:
    """Return the IoU of two masks, and its foreground and background areas in pixels. Void pixels are excluded."""
    is_predicted = prediction.astype(bool, copy=False)
    is_foreground = target == 1
    is_background = target == 0
    true_positives = int(np.count_nonzero(is_foreground & is_predicted))
    false_positives = int(np.count_nonzero(is_background & is_predicted))
    false_negatives = int(np.count_nonzero(is_foreground)) - true_positives
    true_negatives = int(np.count_nonzero(is_background)) - false_positives
    error_count = false_positives + false_negatives
    return {
        "iou": true_positives / (true_positives + error_count),
        "intersection": true_positives,
        "union": true_positives + error_count,
        "background_intersection": true_negatives,
        "background_union": true_negatives + error_count,
    }


def _validate_mask(prediction: Any, shape: tuple[int, ...]) -> np.ndarray:
    mask = np.asarray(prediction)
    if mask.shape != shape or (mask.dtype != bool and not np.isin(mask, (0, 1)).all()):
        raise InputError(
            f"`predict` returned {mask.dtype} values of shape {mask.shape}. "
            f"It must return a bool mask of the query's shape, {shape}."
        )
    return mask.astype(bool)


def _validate_labels(prediction: Any, query_count: int) -> LabelPrediction:
    if not isinstance(prediction, LabelPrediction):
        prediction = LabelPrediction(list(prediction), {})
    if len(prediction.labels) != query_count:
        raise InputError(
            f"`predict` returned {len(prediction.labels)} labels for {query_count} images. Return one for each."
        )
    return prediction


SCORERS: dict[str, Callable[[Any, Any, Episode], Record]] = {
    "segmentation": score_segmentation,
    "classification": score_classification,
}
