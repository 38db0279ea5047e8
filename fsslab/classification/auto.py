"""fsslab's own classifier: ridge regression on several views of frozen features, weighed on the support."""

__lazy_modules__ = ["timm.models"]

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from timm.models import VisionTransformer
from torch import Tensor, nn

from fsslab.backbones.bank import Bank
from fsslab.classification.method import Classifier, Predictor, Support, group_images
from fsslab.data.images import Picture, pictures, resize_image
from fsslab.data.prefetch import map_in_threads
from fsslab.predictors import State, as_labels
from fsslab.products import inner_products
from fsslab.storage import Record

DINOV2_SIZE = 182
_SHARPNESS, _PENALTY, _SCALE = 12.0, 0.1, 8.0


class TransformerViews(nn.Module):
    """Three views from one pass, side by side.

    The class token tells species apart. The mean of the last block's middle patches ignores the surroundings.
    A 3 × 3 grid from three quarters of the depth keeps the layout, which is what tells glyphs and signs apart.
    """

    def __init__(self, transformer: Any) -> None:
        super().__init__()
        self.transformer = transformer
        self.widths = [n * transformer.embed_dim for n in (1, 1, 9)]

    def forward(self, images: Tensor) -> Tensor:
        depth = len(self.transformer.blocks)
        options = {"norm": True, "return_prefix_tokens": True, "intermediates_only": True}
        taps = self.transformer.forward_intermediates(images, [max(3 * depth // 4 - 1, 0), depth - 1], **options)
        (late, _), (last, prefix) = taps
        margin = min(last.shape[2:]) // 4
        layout = F.adaptive_avg_pool2d(_middle(late, max(margin - 1, 0)), 3)
        return torch.cat([prefix[:, 0].float(), _middle(last, margin).mean((2, 3)), layout.flatten(1)], dim=1)


@dataclass
class UnitViews:
    bank: Bank

    def each(self, images: Sequence[np.ndarray]) -> list[Tensor]:
        parts = ((m.embed(images), getattr(m.network, "widths", None)) for m in self.bank.values())
        return [F.normalize(view) for x, widths in parts for view in x.split(widths or x.shape[1], dim=1)]

    def __call__(self, images: Sequence[np.ndarray]) -> Tensor:
        return torch.cat(self.each(images), dim=1)


@dataclass
class Linear:
    weights: Tensor
    bias: Tensor

    def __call__(self, embeddings: Tensor) -> Tensor:
        return inner_products(embeddings, self.weights) + self.bias


class AutoPredictor(Predictor):
    """Its file stores no support image."""

    embed: UnitViews

    @property
    def device(self) -> torch.device:
        return next(iter(self.embed.bank.values())).runtime.device

    def logits(self, images: Any) -> Tensor:
        """Compute class logits. On an accelerator, threads decode and resize files while the backbone runs.

        Args:
            images: One or more paths, Pillow images or (height, width[, channels]) arrays.

        Returns:
            A tensor of shape (image_count, class_count). Column ``i`` belongs to ``self.classes[i]``.
        """
        if self.device.type == "cpu":
            return super().logits(images)
        images = iter(pictures(images))
        first_images = list(islice(images, 1))
        images = chain(first_images, images)
        if first_images and isinstance(first_images[0], np.ndarray):  # decoded already, and possibly cached
            return self._compute_logits(map(self.read_query, images))
        return self._compute_logits(map_in_threads(self.load_query, images, lambda pixels: pixels.nbytes))

    def load_query(self, image: Picture) -> np.ndarray:
        """Decode an image for ``logits``, and resize it if every backbone resizes alike. It is thread-safe."""
        pixels = self.read_query(image)
        preprocessings = [member.preprocessing for member in self.embed.bank.values()]
        size = preprocessings[0].size
        is_shared = all(preprocessing.antialias and preprocessing.size == size for preprocessing in preprocessings)
        return resize_image(pixels, size) if is_shared else pixels

    @torch.no_grad()
    def _compute_logits(self, images: Iterable[np.ndarray]) -> Tensor:
        batch_size = min(member.batch_size for member in self.embed.bank.values())
        logits = [self.head(self.embed(batch)) for batch in group_images(images, batch_size)]
        return torch.cat(logits) if logits else torch.empty(0, len(self.classes))

    def _state(self) -> State:
        return vars(self.head), {"classes": self.classes}


class Auto(Classifier):
    """A transformer gives three views and any other backbone one. A bank's members all take part.

    View v's kernel Kᵥ gets the weight exp(12·aᵥ), where aᵥ is its correlation, over pairs of support images, with
    "same class". With one shot that is undefined, and the views count equally. Every class has the same total weight.
    """

    name = "auto"

    def __init__(self, bank: Bank) -> None:
        super().__init__(
            {
                name: replace(member, network=TransformerViews(member.network))
                if _has_views(member.network)
                else member
                for name, member in bank.items()
            }
        )

    def restore(self, tensors: Mapping[str, Tensor], state: Record) -> Predictor:
        head = Linear(**{name: tensor.to(self.runtime.device) for name, tensor in tensors.items()})
        return AutoPredictor(UnitViews(self.bank), head, classes=as_labels(state["classes"]))

    def _fit(self, support: Support) -> Predictor:
        embed, targets = UnitViews(self.bank), support.targets
        rarity = targets @ (len(targets) / targets.shape[1] / targets.sum(0))
        views = embed.each(support.images)
        centres = [rarity @ view / len(targets) for view in views]
        views = [view - centre for view, centre in zip(views, centres, strict=True)]
        kernels = torch.stack([inner_products(view, view) for view in views])
        shares = (_SHARPNESS * alignment(kernels, targets)).softmax(0)
        kernel = torch.tensordot(shares, kernels, 1)
        penalty = _PENALTY * kernel.diagonal().mean().clamp(min=1e-6) / rarity
        dual = torch.linalg.solve(kernel + penalty.diag(), _SCALE * (targets - 1 / targets.shape[1]))
        weights = dual.mT @ torch.cat([share * view for share, view in zip(shares, views, strict=True)], dim=1)
        return AutoPredictor(embed, Linear(weights, -weights @ torch.cat(centres)))


def alignment(kernels: Tensor, targets: Tensor) -> Tensor:
    """Pearson's correlation of each (images, images) kernel with "same class", off the diagonal; 0 where undefined."""
    rows, columns = torch.triu_indices(len(targets), len(targets), 1, device=targets.device)
    pairs, same = kernels[:, rows, columns], (targets @ targets.mT)[rows, columns]
    return F.cosine_similarity(pairs - pairs.mean(1, keepdim=True), same - same.mean())


def _has_views(network: nn.Module) -> bool:
    return isinstance(network, VisionTransformer) and network.num_prefix_tokens > 0


def _middle(maps: Tensor, margin: int) -> Tensor:
    return maps[..., margin : maps.shape[2] - margin, margin : maps.shape[3] - margin].float()
