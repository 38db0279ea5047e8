"""The augmentation of SUR, URL and FlatFSL, on a whole batch at once."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fsslab.graphs import Replay
from fsslab.runtime import upload


def augment(pixels: Tensor, generator: torch.Generator, replay: Replay | None = None) -> Tensor:
    """Jitter the colours, then reflect-pad by 8 pixels, or by a tenth of a smaller image, and crop. There is no flip.

    Args:
        pixels: Values from 0 to 255, of shape (batch, height, width, 3).
        generator: The CPU generator that draws the jitter and the crop offsets.
        replay: If given, it runs the transformation as one CUDA graph.

    Returns:
        A float32 tensor of the same shape and range.
    """
    jitter = 2 * torch.rand(4, len(pixels), 1, 1, 1, generator=generator) - 1
    offsets = torch.randint(2 * _get_padding(pixels) + 1, (len(pixels), 2), generator=generator)
    arguments = pixels, upload(jitter, pixels.device), upload(offsets, pixels.device)
    return replay(_transform, *arguments) if replay else _transform(*arguments)


def _get_padding(pixels: Tensor) -> int:
    return min(8, min(pixels.shape[1:3]) // 10)


def _transform(pixels: Tensor, jitter: Tensor, offsets: Tensor) -> Tensor:
    brightness, saturation, contrast, hue = jitter
    x = adjust_colour(pixels.movedim(3, 1).contiguous() + 0.125 * brightness, 1 + 0.2 * saturation, 0)
    x = torch.lerp(x.mean((2, 3), keepdim=True), x, 1 + 0.2 * contrast).clamp_(0, 255)
    x = F.pad(adjust_colour(x, 1, 0.03 * hue), [_get_padding(pixels)] * 4, mode="reflect").movedim(1, 3)
    images, rows, columns = (torch.arange(length, device=x.device) for length in pixels.shape[:3])
    tops, lefts = offsets[:, :, None, None].unbind(1)
    return x[images[:, None, None], tops + rows[:, None], lefts + columns].contiguous()


def adjust_colour(x: Tensor, saturation: Tensor | float, hue: Tensor | float) -> Tensor:
    """Scale the HSV saturation of (B, 3, H, W) values, and turn their hue by a fraction of the circle."""
    red, green, blue = x.split(1, dim=1)
    value = x.amax(1, keepdim=True)
    chroma = value - x.amin(1, keepdim=True)
    sector = torch.where(
        value == red,
        green - blue,
        torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma),
    )
    phases = torch.arange(5.0, 0, -2, device=x.device)[:, None, None]
    k = (phases + sector / chroma.clamp(min=1e-6) + 6 * hue) % 6
    return value - torch.minimum(chroma * saturation, value) * torch.minimum(k, 4 - k).clamp(0, 1)
