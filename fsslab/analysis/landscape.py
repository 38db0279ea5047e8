"""The loss around a model's weights."""

__lazy_modules__ = ["pandas"]

from collections.abc import Iterable, Sequence
from itertools import islice, product
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from fsslab.analysis.dependence import BatchLoss
from fsslab.analysis.objective import Objective
from fsslab.errors import require_choice, require_count, require_positive
from fsslab.estimates import Estimate, sample_mean


def loss_fluctuation(
    model: nn.Module,
    loss: BatchLoss,
    batches: Iterable[Any],
    *,
    deviation: float = 0.01,
    parameters: Sequence[str] | None = None,
    draws: int = 20,
    seed: int = 0,
) -> Estimate:
    """The mean rise of the loss under Gaussian noise on the weights, which for small noise is ½σ²·trace(H).

    Each draw is applied with both signs, which cancels the gradient's share of the variance.
    """
    require_positive("deviation", deviation)
    require_count("draws", draws)
    objective = Objective(model, loss, batches, parameters)
    centre, noises = objective.value(), islice(objective.noises(seed), draws)
    rises = [(_at(objective, [n], [deviation]) - centre) + (_at(objective, [n], [-deviation]) - centre) for n in noises]
    return sample_mean((torch.stack(rises) / 2).tolist())


def loss_landscape(
    model: nn.Module,
    loss: BatchLoss,
    batches: Iterable[Any],
    *,
    dimensions: int = 1,
    radius: float = 1.0,
    points: int = 21,
    parameters: Sequence[str] | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """The ``loss`` at each ``x`` (and ``y``) along random filter-normalised directions (Li et al., 2018).

    Each filter of a direction is as long as the weights' own, and biases and normalisation layers stay fixed.
    If ``parameters`` selects only such vectors, each is one filter. The filters of an all-zero weight, such as an
    untrained adapter, have length 1.
    """
    require_choice("dimensions", dimensions, (1, 2))
    require_positive("radius", radius)
    require_count("points", points, least=2)
    objective = Objective(model, loss, batches, parameters, quick=True)
    directions = [_normalise_filters(n, objective.weights) for n in islice(objective.noises(seed), dimensions)]
    grid = list(product(torch.linspace(-radius, radius, points, dtype=torch.float64).tolist(), repeat=dimensions))
    losses = torch.stack([_at(objective, directions, position) for position in grid])
    return pd.DataFrame(grid, columns=[*"xy"[:dimensions]]).assign(loss=losses.tolist())


def _at(objective: Objective, directions: Sequence[list[Tensor]], position: Sequence[float]) -> Tensor:
    """The objective's model is a copy, and is left there."""
    torch._foreach_copy_(objective.weights, objective.centre)
    for direction, step in zip(directions, position, strict=True):
        torch._foreach_add_(objective.weights, direction, alpha=step)
    return objective.value()


def _normalise_filters(noises: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
    has_matrix = any(weight.ndim > 1 for weight in weights)

    def normalise_noise(noise: Tensor, weight: Tensor) -> Tensor:
        if weight.ndim < 2 and has_matrix:
            return torch.zeros_like(noise)
        filter_axes = list(range(1, weight.ndim)) or None
        weight_norms, noise_norms = (torch.linalg.vector_norm(x, 2, filter_axes, keepdim=True) for x in (weight, noise))
        return noise * (weight_norms.where(weight_norms.any(), 1) / noise_norms)

    return list(map(normalise_noise, noises, weights))
