"""From a probe's coarse scores to a logit for each pixel."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fsslab.optim.descent import descend
from fsslab.runtime import upload
from fsslab.segmentation.auto.adamw import FunctionalAdamW
from fsslab.segmentation.auto.cues import compute_texture, refine_scores_at_edges

_MIX, _OFFSET = (1.5, 1.2, 1.2, 0.6), -0.3
_WIDTH, _STEPS, _SAMPLES = 24, 60, 3000


@dataclass
class Refiner:
    """A fixed mix of the edge-aligned scores, plus a correction that a small network learns from the supports.

    The correction finds what is thinner than a patch. On coarse objects it mostly learns the supports' accidents, so
    it is scaled by a ``reliance`` that grows with what patches cannot express of the masks, and with the shots.
    """

    hidden: Tensor
    hidden_bias: Tensor
    output: Tensor
    output_bias: Tensor

    @classmethod
    def fit(cls, views: Iterable[tuple[Tensor, Tensor, np.ndarray]], count: int, reliance: Tensor) -> Self:
        """``count`` views, each (1, H, W, 3) bytes, held-out (classes, 1, h, w) scores and (H, W) labels from 0."""
        random, share = np.random.default_rng(0), max(_SAMPLES // count, 100)
        samples = [_sample(_compute_inputs(image, scores), labels, share, random) for image, scores, labels in views]
        inputs, labels, weights = (torch.cat(parts, -1) for parts in zip(*samples, strict=True))
        classes = len(reliance)
        truth = (labels == torch.arange(1, classes + 1, device=labels.device)[:, None]).float()
        start = random.uniform(-1, 1, (_WIDTH, len(inputs) + 1)) / len(inputs) ** 0.5
        hidden, bias = torch.from_numpy(start).to(inputs).split([len(inputs), 1], dim=1)
        refiner = cls(hidden.clone(), bias.clone(), inputs.new_zeros(classes, _WIDTH), inputs.new_zeros(classes, 1))
        refiner._train(inputs, truth, weights / count)
        refiner.output *= reliance[:, None]
        refiner.output_bias *= reliance[:, None]
        return refiner

    def __call__(self, pixels: Tensor, scores: Tensor) -> Tensor:
        """Return (classes, B, H, W) logits against the background, for (B, H, W, 3) bytes and (classes, B, h, w)."""
        inputs = _compute_inputs(pixels, scores)
        return (self._mix(inputs) + self._correction(inputs)).unflatten(1, pixels.shape[:3])

    def _mix(self, inputs: Tensor) -> Tensor:
        cues = inputs[: len(_MIX) * len(self.output)].unflatten(0, (-1, len(_MIX)))
        return upload(_MIX, inputs.device) @ cues + _OFFSET

    def _correction(self, inputs: Tensor) -> Tensor:
        return self.output_bias.addmm(self.output, self.hidden_bias.addmm(self.hidden, inputs).relu_())

    def _train(self, inputs: Tensor, truth: Tensor, weights: Tensor) -> None:
        """Cross-entropy plus soft IoU, without which a rare class would stay under one half."""
        mix = self._mix(inputs)

        def loss() -> Iterator[Tensor]:
            logits = mix + self._correction(inputs)
            entropy = F.binary_cross_entropy_with_logits(logits, truth, weights, reduction="sum")
            chances = logits.sigmoid()
            both = (chances * truth) @ weights
            yield entropy - (both / ((chances + truth) @ weights - both)).sum()

        optimiser: Any = FunctionalAdamW(vars(self).values(), lr=0.02, weight_decay=1.0)
        descend(optimiser, loss, _STEPS)


def _compute_inputs(pixels: Tensor, scores: Tensor) -> Tensor:
    """Return (4 × classes + 18, B × H × W)."""
    images = pixels.movedim(3, 0).contiguous().to(scores.dtype) / 255
    return torch.cat([refine_scores_at_edges(images, scores).flatten(0, 1), compute_texture(images)]).flatten(1)


def _sample(
    inputs: Tensor, labels: np.ndarray, share: int, random: np.random.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """As many pixels of each label, however rare, each weighted by the area that it stands for."""
    flat = labels.ravel()
    areas = np.bincount(flat)
    chosen = np.concatenate([random.choice(np.flatnonzero(flat == label), share) for label in np.flatnonzero(areas)])
    weights = areas[flat[chosen]] / (share * len(flat))
    places, picked = (torch.from_numpy(part).to(inputs.device) for part in (chosen, flat[chosen]))
    return inputs[:, places], picked, torch.from_numpy(weights).to(inputs)
