"""Scores of a table of episodes, with their uncertainty."""

import math
from collections.abc import Callable

import numpy as np
import pandas as pd

from fsslab.errors import require_choice
from fsslab.estimates import Estimate, sample_mean

RESAMPLES = 2000

Metric = Callable[[pd.DataFrame, np.ndarray], np.ndarray]
"""A score in percent for each row of a (resamples, episodes) matrix of how often each episode counts."""


def class_miou(table: pd.DataFrame, counts: np.ndarray) -> np.ndarray:
    """The benchmark's score: areas are summed in each class and then divided; background is no class."""
    member = pd.get_dummies(table["class"]).to_numpy(float)
    intersection, union = ((counts * table[area].to_numpy()) @ member for area in ("intersection", "union"))
    return 100 * (intersection / np.maximum(union, 1)).sum(1) / (counts @ member > 0).sum(1)


def pooled_iou(table: pd.DataFrame, counts: np.ndarray, side: str = "") -> np.ndarray:
    """All classes as one."""
    intersection, union = (counts @ table[side + area].to_numpy() for area in ("intersection", "union"))
    return 100 * intersection / np.maximum(union, 1)


def fb_iou(table: pd.DataFrame, counts: np.ndarray) -> np.ndarray:
    """The mean of the foreground's and the background's pooled IoU."""
    return (pooled_iou(table, counts) + pooled_iou(table, counts, "background_")) / 2


def _mean_of(column: str) -> Metric:
    return lambda table, counts: 100 * counts @ table[column].to_numpy() / counts.sum(1)


METRICS: dict[str, dict[str, Metric]] = {
    "segmentation": {
        "miou": class_miou,
        "fb_iou": fb_iou,
        "pooled_iou": pooled_iou,
        "episode_iou": _mean_of("iou"),
    },
    "classification": {"accuracy": _mean_of("accuracy")},
}
"""Each task's metrics. The first is its default."""


def estimate(task: str, metric: str | None, table: pd.DataFrame, minus: pd.DataFrame | None = None) -> Estimate:
    """A score, or its paired difference from that of ``minus``, a table of the same episodes.

    Accuracy has the field's ±1.96σ/√n, and a difference of accuracies the paired t-test. An IoU is a ratio of
    sums, so its error comes from resampling episodes.
    """
    metric = metric or next(iter(METRICS[task]))
    require_choice("metric", metric, METRICS[task])
    function, n = METRICS[task][metric], len(table)

    def scores(counts: np.ndarray) -> np.ndarray:
        return function(table, counts) - (0 if minus is None else function(minus, counts))

    value = float(scores(np.ones((1, n)))[0])
    if n < 2:
        return Estimate(value, math.nan)
    if metric == "accuracy":
        if minus is None:
            return Estimate(value, float(100 * table[metric].std(ddof=0)) / math.sqrt(n))
        return sample_mean(100 * (table[metric].to_numpy() - minus[metric].to_numpy()))
    counts = np.random.default_rng(0).multinomial(n, np.full(n, 1 / n), RESAMPLES).astype(float)
    return Estimate(value, float(scores(counts).std()) * math.sqrt(n / (n - 1)), n - 1)
