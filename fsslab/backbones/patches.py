"""A frozen vision transformer read at some of its blocks."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fsslab.backbones.frozen import freeze
from fsslab.backbones.pretrained import normalise, statistics
from fsslab.backbones.transformers import HYBRID_STRIDE, create_transformer, is_hybrid_name
from fsslab.data.images import as_size, resize_image
from fsslab.errors import InputError
from fsslab.graphs import Replay
from fsslab.products import quick_products
from fsslab.runtime import Runtime, upload
from fsslab.storage import Record
from fsslab.storage.hashing import tensors_digest

DINOV2 = "vit_small_patch14_dinov2.lvd142m"


class PatchBackbone:
    """Images are stretched to a square of ``size``, which is rounded down to whole patches."""

    def __init__(self, name: str, size: int, runtime: Runtime) -> None:
        side, other = as_size(size, 32, 1120)
        if side != other:
            raise InputError(f"A transformer reads squares here, not {size!r}. Give one side.")
        if is_hybrid_name(name):
            side -= side % HYBRID_STRIDE
        network = create_transformer(name, side)
        self.name, self.runtime, self.depth = name, runtime, len(network.blocks)
        self.cells = network.patch_embed.grid_size[0]
        self.patch = side // self.cells if is_hybrid_name(name) else network.patch_embed.patch_size[0]
        self.size = self.patch * self.cells
        network.patch_embed.strict_img_size = False
        weights = tensors_digest(network.state_dict())
        self.record: Record = runtime.record | {"backbone": name, "weights": weights, "image_size": self.size}
        self.network = freeze(network, runtime)
        self._replays: dict[tuple[int, ...], Replay] = defaultdict(Replay)

    def patches(self, image: np.ndarray, blend: dict[float, float]) -> Tensor:
        """(cells², channels) of unit length, in which each depth has its share of ``blend``."""
        return self.extract_patch_features(self._upload_images([image]), blend)[0]

    def extract_patch_features(self, pixels: Tensor, blend: dict[float, float]) -> Tensor:
        """Compute unit-length patch features for a batch.

        Args:
            pixels: (images, size, size, 3) bytes on the device.
            blend: The squared length of each depth's channels, by depth as a fraction of the blocks.

        Returns:
            A float32 tensor of shape (images, cells², channels).
        """
        tokens = self._compute_tokens(pixels, list(blend), use_graph=len(pixels) == 1)  # a batch is not launch-bound
        weighted = zip(tokens, blend.values(), strict=True)
        return torch.cat([weight**0.5 * F.normalize(patches, dim=2) for patches, weight in weighted], dim=2)

    def _upload_images(self, images: Sequence[np.ndarray]) -> Tensor:
        return upload(np.stack([resize_image(image, (self.size, self.size)) for image in images]), self.runtime.device)

    @torch.inference_mode(False)
    @torch.no_grad()
    @quick_products()
    def _compute_tokens(self, pixels: Tensor, depths: Sequence[float], *, use_graph: bool) -> list[Tensor]:
        blocks = tuple(max(round(depth * self.depth), 1) - 1 for depth in depths)
        return self._replays[blocks](partial(self._read, blocks), pixels) if use_graph else self._read(blocks, pixels)

    def _read(self, blocks: Sequence[int], pixels: Tensor) -> list[Tensor]:
        batch = normalise(pixels, *statistics(self.network)).to(self.runtime.dtype)
        options = {"norm": True, "output_fmt": "NLC", "intermediates_only": True}
        return [patches.float() for patches in self.network.forward_intermediates(batch, list(blocks), **options)]


@lru_cache(maxsize=3)
def stock_patches(name: str, size: int, runtime: Runtime) -> PatchBackbone:
    """Nothing changes a backbone, so methods share one."""
    return PatchBackbone(name, size, runtime)
