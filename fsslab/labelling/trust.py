"""How well a method labels one's own examples when each is left out."""

__lazy_modules__ = ["scipy.stats"]

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import binomtest

from fsslab.data.class_labels import read_class_labels
from fsslab.data.images import describe, read_images
from fsslab.data.mask_encoding import Foreground
from fsslab.data.masks import read_label_maps
from fsslab.errors import InputError
from fsslab.estimates import sample_mean
from fsslab.progress import track
from fsslab.storage.memory_cache import content_key


@dataclass(frozen=True, repr=False)
class Trust:
    """A score in percent with its 95% interval, and each example's own under its name."""

    measure: str
    score: float
    interval: tuple[float, float]
    each: pd.Series

    def __repr__(self) -> str:
        low, high = self.interval
        return (
            f"Leaving out each of {len(self.each)} examples gives {self.measure} of {self.score:.0f}% "
            f"(95% interval {low:.0f} to {high:.0f}). That holds for images like the examples."
        )


def leave_one_out(
    method: Any, images: Sequence[Any], targets: Sequence[Any], *, foreground: Foreground = None
) -> Trust:
    """Fit to all examples but one, and score that one, in turn. ``targets`` are masks or labels.

    Each fit has one example fewer than the real one, so the score errs low. The only example of a class is never
    left out. Exact duplicates are excluded together, and are scored once. Ignored mask pixels are not scored.
    ``foreground`` is as for ``read_mask``.
    """
    if len(images) != len(targets):
        raise InputError(f"There are {len(images)} images and {len(targets)} masks or labels. Give one for each.")
    segmenting, pixels = method.task == "segmentation", read_images(images)
    truths: Any = read_label_maps(targets, foreground) if segmenting else read_class_labels(targets)
    shown = [set(np.unique(truth).tolist()) - {0} if segmenting else {truth} for truth in truths]
    image_hashes = [content_key(image) for image in pixels]
    unique_indices = sorted(map(image_hashes.index, set(image_hashes)))
    support_indices = {
        index: [other for other, image_hash in enumerate(image_hashes) if image_hash != image_hashes[index]]
        for index in unique_indices
    }
    turns = [
        index
        for index, indices in support_indices.items()
        if indices and shown[index] <= set().union(*(shown[other] for other in indices))
    ]
    if len(turns) < 2:
        raise InputError("Leaving one out needs two examples of a class that are not exact duplicates. Label another.")
    scores = []
    for i in track(turns, "Leaving one out"):
        predictor = method.fit([pixels[j] for j in support_indices[i]], [truths[j] for j in support_indices[i]])
        guess = predictor.predict(pixels[i] if segmenting else [pixels[i]])
        if segmenting:
            guess = np.where(truths.ignored[i], 0, guess)
        scores.append(100 * (_mean_iou(guess, truths[i], shown[i]) if segmenting else float(guess[0] == truths[i])))
    each = pd.Series(scores, [describe(images[i], f"example {i}") for i in turns])
    if segmenting:
        low, high = np.clip(sample_mean(scores).interval, 0, 100)
    else:
        low, high = 100 * np.array(binomtest(np.count_nonzero(scores), len(scores)).proportion_ci(method="wilson"))
    return Trust("a mean IoU" if segmenting else "an accuracy", float(each.mean()), (float(low), float(high)), each)


def _mean_iou(guess: np.ndarray, truth: np.ndarray, labels: set[int]) -> float:
    return float(np.mean([((guess == n) & (truth == n)).sum() / ((guess == n) | (truth == n)).sum() for n in labels]))
