"""The regions of a support whose mean features stand for its foreground and its background."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fsslab.data.masks import resize_mask

REGIONS = 5


def pooling(masks: np.ndarray, side: int, random: np.random.Generator) -> Tensor:
    """From (shots, H, W) masks, the (1 + 5·shots, shots·side²) weights of the foreground's mean and each region's."""
    grids = [resize_mask(mask, (side, side)).ravel() for mask in masks]
    foreground = torch.cat([F.normalize(torch.from_numpy(grid == 1).float(), p=1, dim=0) for grid in grids])
    regions = torch.block_diag(*(torch.from_numpy(_voronoi(grid == 0, side, random)).float() for grid in grids))
    return F.normalize(torch.cat([foreground[None], regions]), p=1)


def _voronoi(background: np.ndarray, side: int, random: np.random.Generator) -> np.ndarray:
    """(5, cells): one random seed, then each the farthest from those before it. A cell joins its nearest seed."""
    if background.sum() < REGIONS:
        background[:REGIONS] = True
    cells = np.flatnonzero(background)
    places = np.stack(np.divmod(cells, side), axis=1)
    distances = [np.square(places - places[random.integers(len(cells))]).sum(1)]
    while len(distances) < REGIONS:
        distances.append(np.square(places - places[np.min(distances, 0).argmax()]).sum(1))
    members = np.zeros((REGIONS, side**2), bool)
    members[np.argmin(distances, 0), cells] = True
    return members
