"""The networks that embed an image as one vector, and how each wants its pixels."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsslab.backbones.frozen import is_resnet
from fsslab.backbones.pretrained import create_network, normalise, statistics
from fsslab.backbones.transformers import create_transformer, is_transformer_name
from fsslab.data.images import Size, as_size, resize_image
from fsslab.errors import InputError
from fsslab.runtime import seeded

FIELD_RESNET = "resnet18-84"
"""The ResNet-18 of SUR, URL and FlatFSL: a 5×5 stem with padding 1, and no max-pooling. It has no stock weights."""
MINIATURE = "resnet10-32"
"""The same design with one narrow block a stage, which trains in seconds."""
CUSTOM = "custom"
FROM_SCRATCH: dict[str, tuple[int, dict[str, Any]]] = {
    FIELD_RESNET: (84, {}),
    MINIATURE: (32, {"layers": (1, 1, 1, 1), "channels": (24, 40, 64, 96), "stem_type": "deep", "stem_width": 12}),
}
"""Each one's image size, and how it differs from timm's ResNet-18."""


@dataclass(frozen=True)
class Preprocessing:
    """``antialias`` is Pillow's bilinear filter; without it, Meta-Dataset's: bilinear with aligned corners."""

    size: Size
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    antialias: bool

    def resize(self, image: np.ndarray) -> Tensor:
        """(H, W, 3) bytes to (*size, 3) values of 0-255."""
        if self.antialias:
            return torch.tensor(resize_image(image, self.size))
        planes = torch.tensor(image, dtype=torch.float32).movedim(2, 0)[None]
        return F.interpolate(planes, self.size, mode="bilinear", align_corners=True)[0].movedim(0, 2)

    def resize_batch(self, images: Sequence[np.ndarray]) -> Tensor:
        """Return (images, *size, 3) values of 0-255, for (H, W, 3) byte images of any sizes."""
        if self.antialias:
            return torch.from_numpy(np.stack([resize_image(image, self.size) for image in images]))
        return torch.stack([self.resize(image) for image in images])

    def normalise(self, pixels: Tensor) -> Tensor:
        return normalise(pixels, self.mean, self.deviation)


def build(
    architecture: str, image_size: int | Size | None, *, pretrained: bool, seed: int = 0
) -> tuple[nn.Module, Preprocessing]:
    """A network with no classifier. ResNets read 84 pixels by default, and ViTs 224."""
    if architecture in FROM_SCRATCH:
        usual, shape = FROM_SCRATCH[architecture]
        size = _size(image_size, usual)
        if max(size) > 128:
            _warn(f"{architecture} has no max-pooling, so at {size} it costs four times a usual ResNet.")
        return _field_resnet(seed, shape), Preprocessing(size, (0.5,) * 3, (0.5,) * 3, antialias=False)
    vit = is_transformer_name(architecture)
    size = _size(image_size, 224 if vit else 84)
    if vit:
        network = create_transformer(architecture, size, pretrained=pretrained, seed=seed)
        patch_size = network.patch_embed.patch_size[0]
        if getattr(network, "dynamic_img_size", False) and any(length % patch_size for length in size):
            raise InputError(f"`image_size` must be a multiple of {patch_size} for {architecture!r}; got {size}.")
    elif not is_resnet(network := create_network(architecture, pretrained=pretrained, seed=seed)):
        raise InputError(f"{architecture!r} is neither a ResNet nor a ViT. Name one of those, or pass a module.")
    if not vit and min(size) < 64:
        _warn(f"The stem of {architecture} shrinks images fourfold, which leaves little of {size}.")
    return network, preprocessing_of(network, size)


def preprocessing_of(network: nn.Module, image_size: int | Size | None) -> Preprocessing:
    return Preprocessing(_size(image_size, 84), *statistics(network), antialias=True)


def _field_resnet(seed: int, shape: dict[str, Any]) -> nn.Module:
    network: Any = create_network("resnet18", pretrained=False, seed=seed, zero_init_last=False, **shape)
    with seeded(seed + 1):
        network.conv1 = nn.Conv2d(3, network.bn1.num_features, 5, stride=2, padding=1, bias=False)
        nn.init.kaiming_normal_(network.conv1.weight, mode="fan_out", nonlinearity="relu")
    network.maxpool = nn.Identity()
    return network


def _size(given: int | Size | None, default: int) -> Size:
    return as_size(default if given is None else given, least=28, most=1024)


def _warn(message: str) -> None:
    warnings.warn(f"{message} Check `image_size`.", stacklevel=3)
