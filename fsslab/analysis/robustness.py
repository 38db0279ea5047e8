"""How much a score moves with the training seed, or with the style of the images."""

__lazy_modules__ = ["pandas"]

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from fsslab.analysis.dependence import BatchLoss
from fsslab.analysis.taps import quick_copy
from fsslab.errors import InputError
from fsslab.estimates import Estimate, sample_mean
from fsslab.products import quick_products


def seed_fluctuation(scores: Sequence[float]) -> Estimate:
    """The best minus the worst of one recipe's scores or losses, one for each seed (the DFN paper's Table 8).

    The error is that of the range of as many normal draws. A range grows with their number, so compare equal numbers.
    """
    if len(scores) < 2:
        raise InputError(f"A fluctuation needs the scores of at least two seeds, and there are {len(scores)}.")
    spread, ranges = float(np.ptp(scores)), np.ptp(np.random.default_rng(0).normal(size=(20_000, len(scores))), axis=1)
    return Estimate(spread, spread * float(ranges.std() / ranges.mean()))


def shift_style(images: Tensor, styles: Tensor, strength: float) -> Tensor:
    """Move the Fourier amplitudes of (..., H, W) images towards those of ``styles``, keeping their phases.

    Colour, contrast and grain change, and shapes stay where they are (Xu et al., 2021). Values are not clipped.
    """
    if images.shape[-2:] != styles.shape[-2:]:
        raise InputError(f"Images are {tuple(images.shape)} and styles {tuple(styles.shape)}. Resize the styles.")
    spectrum = torch.fft.rfft2(images.float())
    amplitude = torch.lerp(spectrum.abs(), torch.fft.rfft2(styles.to(images.device).float()).abs(), strength)
    return torch.fft.irfft2(torch.polar(amplitude, spectrum.angle()), images.shape[-2:])


@torch.no_grad()
@quick_products()
def style_robustness(
    model: nn.Module,
    loss: BatchLoss,
    batches: Iterable[Sequence[Any]],
    styles: Tensor,
    *,
    strengths: Sequence[float] = (0.25, 0.5, 0.75, 1.0),
    seed: int = 0,
) -> pd.DataFrame:
    """At each ``strength``, the ``rise`` of the loss over that of the plain images, with its ``margin`` over batches.

    A batch starts with its (B, C, H, W) images. Each takes the style of one of ``styles``, the same at every strength.
    """
    generator, rises, batches = torch.Generator().manual_seed(seed), [], iter(batches)
    if (first := next(batches, None)) is None:
        raise InputError("There are no batches. Give at least one.")
    model = quick_copy(model, lambda copy: loss(copy, first))
    for images, *rest in chain([first], batches):
        drawn = styles[torch.randint(len(styles), (len(images),), generator=generator)]
        plain = float(loss(model, (images, *rest)))
        rises.append([float(loss(model, (shift_style(images, drawn, s).to(images), *rest))) - plain for s in strengths])
    means = [sample_mean(column) for column in np.transpose(rises)]
    return pd.DataFrame({"strength": strengths, "rise": [m.value for m in means], "margin": [m.margin for m in means]})
