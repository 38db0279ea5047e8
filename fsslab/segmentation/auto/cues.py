"""Per-pixel features that patch features lack.

Every tensor is (channels, batch, height, width), so that flattening the last three dimensions gives the refiner one
column per pixel. Images have three channels with values from 0 to 1.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fsslab.runtime import upload

_DOWNSAMPLING = 4
_BIN_COUNT = 16


def compute_texture(images: Tensor) -> Tensor:
    """Return 18 channels, in units of each image's own contrast.

    At each of three scales: the colour minus that of its surroundings, and the brightness's curvatures and slope.
    """
    red, green, blue = images
    colour = torch.stack([(red + green + blue) / 3, red - green, (red + green) / 2 - blue])
    surround = resize(blur(_downsample(colour), 3), images)
    maps = []
    smooth = colour
    for previous_scale, scale in ((0, 1), (1, 2), (2, 4)):
        smooth = blur(smooth, (scale**2 - previous_scale**2) ** 0.5)
        padded = F.pad(smooth[0], (1, 1, 1, 1), "replicate")
        left = padded[:, 1:-1, :-2]
        right = padded[:, 1:-1, 2:]
        up = padded[:, :-2, 1:-1]
        down = padded[:, 2:, 1:-1]
        xx = left + right - 2 * smooth[0]
        yy = up + down - 2 * smooth[0]
        xy = (padded[:, 2:, 2:] + padded[:, :-2, :-2] - padded[:, 2:, :-2] - padded[:, :-2, 2:]) / 4
        anisotropy = torch.hypot((xx - yy) / 2, xy)
        curvatures = [3 * scale**2 * ((xx + yy) / 2 + sign * anisotropy) for sign in (1, -1)]
        maps += [*(smooth - surround), *curvatures, scale * torch.hypot(right - left, down - up)]
    stacked = torch.stack(maps).div_((colour[0] - surround[0]).std((1, 2), keepdim=True) + 0.01)
    return stacked.abs().add_(1).log_().copysign_(stacked)


def refine_scores_at_edges(images: Tensor, scores: Tensor) -> Tensor:
    """Return (classes, 4, batch, height, width): the upsampled scores, and three alignments to the image's edges.

    Two are guided filters (He et al., 2013), and the third is the mean score of each pixel's colour.
    """
    guide = blur(images, 1)
    small_guide = _downsample(guide)
    small_scores = (2 * resize(scores, small_guide)).tanh()
    filtered = [_apply_guided_filter(guide, small_guide, small_scores, radius) for radius in (4, 11)]
    return torch.stack([resize(scores, images), *filtered, _average_by_colour(guide, small_guide, small_scores)], dim=1)


def blur(maps: Tensor, standard_deviation: float) -> Tensor:
    """Apply a Gaussian filter with replicated borders.

    A CPU sums shifted maps, in a sixth of the time of its convolution. An accelerator uses depthwise convolutions.
    """
    padding = round(3 * standard_deviation)
    weights = (-torch.arange(-padding, padding + 1).square() / (2 * standard_deviation**2)).softmax(0)
    smooth = F.pad(_merge_planes(maps), [padding] * 4, "replicate")
    if not maps.is_cpu:
        plane_count = smooth.shape[1]
        kernel = upload(weights.repeat(plane_count), maps.device)
        smooth = F.conv2d(smooth, kernel.view(plane_count, 1, -1, 1), groups=plane_count)
        return F.conv2d(smooth, kernel.view(plane_count, 1, 1, -1), groups=plane_count).reshape(maps.shape)
    first_weight, *other_weights = weights.tolist()
    for axis in (-2, -1):
        source = smooth
        smooth = first_weight * source.narrow(axis, 0, maps.shape[axis])
        for start, weight in enumerate(other_weights, 1):
            smooth.add_(source.narrow(axis, start, maps.shape[axis]), alpha=weight)
    return smooth.reshape(maps.shape)


def resize(maps: Tensor, target: Tensor) -> Tensor:
    """Interpolate (..., height, width) maps bilinearly to the height and width of ``target``."""
    return F.interpolate(_merge_planes(maps), target.shape[-2:], mode="bilinear")[0].unflatten(0, maps.shape[:-2])


def _merge_planes(maps: Tensor) -> Tensor:
    """Return (1, planes, height, width). With this shape, a batch of one is not mistaken for channels-last memory."""
    return maps.flatten(0, -3)[None]


def _downsample(maps: Tensor) -> Tensor:
    return F.avg_pool2d(maps.flatten(0, 1), _DOWNSAMPLING).unflatten(0, maps.shape[:2])


def _apply_guided_filter(guide: Tensor, small_guide: Tensor, small_scores: Tensor, radius: int) -> Tensor:
    """Fit the scores as a local affine function of colour on the small grid, and evaluate it on the full grid."""
    positions = [torch.arange(length, device=guide.device) for length in small_guide.shape[2:]]
    row_filter, column_filter = (F.normalize(((i[:, None] - i).abs() <= radius).float(), p=1) for i in positions)

    def apply_box_filter(maps: Tensor) -> Tensor:
        return row_filter @ maps @ column_filter.mT

    mean_colour = apply_box_filter(small_guide)
    mean_score = apply_box_filter(small_scores)
    variance = apply_box_filter(small_guide[:, None] * small_guide) - mean_colour[:, None] * mean_colour
    covariance = apply_box_filter(small_guide[:, None] * small_scores) - mean_colour[:, None] * mean_score
    ridge = 2e-3 * torch.eye(3, device=guide.device)[..., None, None, None]
    slopes = _solve_per_pixel(variance + ridge, covariance).transpose(0, 1)
    offsets = mean_score - (slopes * mean_colour).sum(1)
    return (resize(apply_box_filter(slopes), guide) * guide).sum(1) + resize(apply_box_filter(offsets), guide)


def _solve_per_pixel(matrices: Tensor, targets: Tensor) -> Tensor:
    """Solve positive definite (3, 3, ...) systems for (3, classes, ...) targets.

    An accelerator's batched solvers are not designed for 400,000 tiny systems, so it runs Gauss-Jordan elimination as
    elementwise operations. Positive definite matrices need no pivoting.
    """
    if matrices.is_cpu:
        solution = torch.linalg.solve_ex(matrices.movedim((0, 1), (-2, -1)), targets.movedim((0, 1), (-2, -1))).result
        return solution.movedim((-2, -1), (0, 1))
    augmented = torch.cat([matrices, targets], dim=1)
    for index in range(3):
        pivot_row = augmented[index] / augmented[index, index]
        augmented = augmented - augmented[:, index, None] * pivot_row
        augmented[index] = pivot_row
    return augmented[:, 3:]


def _average_by_colour(guide: Tensor, small_guide: Tensor, small_scores: Tensor) -> Tensor:
    """Return the mean score of each pixel's bin in its own image's smoothed colour histogram."""
    minimum = small_guide.amin((2, 3), keepdim=True)
    extent = small_guide.amax((2, 3), keepdim=True) - minimum + 1e-3
    batch_size = guide.shape[1]
    image_offsets = _BIN_COUNT**3 * torch.arange(batch_size, device=guide.device)[:, None, None]

    def get_bin_indices(images: Tensor) -> Tensor:
        red, green, blue = ((images - minimum) / extent * (_BIN_COUNT - 1)).round_().clamp_(0, _BIN_COUNT - 1)
        return ((red * _BIN_COUNT + green) * _BIN_COUNT + blue).long() + image_offsets

    votes = F.pad(small_scores.flatten(1), (0, 0, 0, 1), value=1)
    sums = votes.new_zeros(len(votes), batch_size * _BIN_COUNT**3)
    sums.index_add_(1, get_bin_indices(small_guide).flatten(), votes)
    sums = F.avg_pool3d(sums.view(-1, _BIN_COUNT, _BIN_COUNT, _BIN_COUNT), 3, 1, 1).reshape(len(votes), -1)
    return (sums[:-1] / (sums[-1] + 1))[:, get_bin_indices(guide)]
