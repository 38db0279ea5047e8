"""Source training of FPTrans, with or without a DFN."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import v2

from fsslab.data.dataset import Item
from fsslab.data.images import as_size
from fsslab.data.masks import VOID, resize_mask
from fsslab.data.segmentation.dataset import SegmentationDataset
from fsslab.errors import InputError
from fsslab.optim import SAM
from fsslab.optim.passes import Loss
from fsslab.ranks import rank
from fsslab.runtime import seeded, upload
from fsslab.segmentation.adapters import AdapterSpec
from fsslab.segmentation.fptrans import FPTrans
from fsslab.segmentation.fptrans.network import PAPER_SIDE, PAPER_TRANSFORMER, Transformer, load_transformer, margins
from fsslab.storage import Record
from fsslab.storage.hashing import tensors_digest
from fsslab.training.episodic import EpisodicJob, EpisodicRecipe

_AUGMENT = v2.Compose(
    [
        v2.RandomAffine(
            10,
            scale=(0.9, 1.1),
            interpolation=v2.InterpolationMode.BILINEAR,
            fill={tv_tensors.Mask: VOID, "others": 128},
        ),
        v2.RandomApply([v2.GaussianBlur(5)]),
        v2.RandomHorizontalFlip(),
    ]
)


@dataclass(frozen=True, kw_only=True)
class TransformerRecipe(EpisodicRecipe):
    """The defaults are FPTrans's, with a DFN and SAM-SVN. SGD has momentum 0.9 and a weight decay of 5e-5.

    Images are stretched to a square before they are augmented, where the public code crops.
    """

    batch_size: int = 4
    image_size: int = PAPER_SIDE
    shots: int = 1


class TransformerJob(EpisodicJob):
    model: Transformer
    recipe: TransformerRecipe
    checkpoint_format = "transformer"

    def __init__(self, data: SegmentationDataset, validation: Any, recipe: TransformerRecipe) -> None:
        super().__init__(data, validation, recipe, as_size(recipe.image_size, 48, 1024), recipe.shots)

    def new_optimiser(self) -> SAM:
        sgd = torch.optim.SGD(self.model.parameters(), self.recipe.lr, momentum=0.9, weight_decay=5e-5, fused=True)
        return SAM(self.model, sgd, self.perturbation)

    def losses(self, step: int) -> list[Loss]:
        seeds = np.random.default_rng([self.recipe.seed, 2, step, rank()]).integers(
            2**62, size=self.recipe.batch_size + 1
        )
        with seeded(int(seeds[-1])):
            loaded = [[self._augmented(item) for item in episode] for episode in self.episodes_of(step)]
        images, masks = (np.array([[pair[side] for pair in episode] for episode in loaded]) for side in (0, 1))
        chunk = self.recipe.micro_batch or len(images)
        parts = ((images[i : i + chunk], masks[i : i + chunk], int(seeds[i])) for i in range(0, len(images), chunk))
        return [partial(self._loss, *part) for part in parts]

    def save(self, path: Path, training: Record) -> None:
        self.model.save(path, training, half=self.recipe.half)

    def _method(self) -> FPTrans:
        return FPTrans(self.model)

    def _start(self, spec: AdapterSpec | None) -> tuple[Transformer, Record]:
        recipe = self.recipe
        if spec and spec.position != "deep":
            raise InputError("FPTrans takes an adapter only after its encoder. Use the position 'deep'.")
        earlier, record = load_transformer(recipe.init, recipe.runtime) if recipe.init else (None, {})
        backbone = record.get("backbone") or recipe.backbone or PAPER_TRANSFORMER
        with seeded(recipe.seed):
            network = Transformer(backbone, self.size[0], recipe.shots, spec, recipe.runtime)
        if earlier is None:
            return network, {"backbone": backbone, "init": None, "method": "fptrans"}
        if (earlier.side, record["shots"]) != (network.side, recipe.shots):
            raise InputError(f"{recipe.init} has image_size={earlier.side} and shots={record['shots']}. Use the same.")
        same = earlier.record["adapter"] == network.record["adapter"]
        weights = {name: tensor for name, tensor in earlier.state_dict().items() if same or "adapters" not in name}
        network.load_state_dict(weights, strict=False)
        return network, {"backbone": backbone, "init": tensors_digest(weights), "method": "fptrans"}

    def _augmented(self, item: Item) -> tuple[np.ndarray, np.ndarray]:
        """An image whose object the augmentation would push out of the frame stays as it is."""
        image, mask = self.data.load(item, self.size)
        pixels, labels = _AUGMENT(torch.tensor(image).movedim(2, 0), tv_tensors.Mask(mask.copy()))
        return (pixels.movedim(0, 2).numpy(), labels.numpy()) if (labels == 1).any() else (image, mask)

    def _loss(self, images: np.ndarray, masks: np.ndarray, seed: int) -> Tensor:
        """Both kinds of proxy's weighted cross-entropy, plus 0.02 of the pairwise loss."""
        network, random = self.model, np.random.default_rng(seed)
        features, prompts = network.encode(images, masks[:, 1:], random)
        with seeded(seed):
            maps, prompted = network.upsample(features), network.prompt_proxies(prompts)
        truth, weights = (upload(np.float32(x), maps.device) for x in (masks[:, 0] == 1, boundary_weights(masks[:, 0])))
        entropy = sum(
            F.binary_cross_entropy_with_logits(margins(maps[:, 0], own, self.size), truth, weights, reduction="sum")
            for own in (network.proxies(maps[:, 1:], masks[:, 1:], random), prompted)
        )
        small = np.array([[resize_mask(mask, (maps.shape[2],) * 2) for mask in episode] for episode in masks])
        pairwise = pairwise_loss(maps, upload(small, maps.device))
        return (entropy / weights.sum() + 0.02 * pairwise) * len(images) / self.recipe.batch_size


def boundary_weights(masks: np.ndarray) -> np.ndarray:
    """1 + exp(−D/25), with D the distance to the outline in pixels of a 480-pixel image; 0 on void pixels."""
    weights = []
    for mask in masks:
        outline = ndimage.morphological_gradient((mask == 1).astype(np.uint8), 3)
        distance = ndimage.distance_transform_edt(outline == 0) * PAPER_SIDE / len(mask)
        weights.append((1 + np.exp(-distance / 25)) * (mask != VOID))
    return np.stack(weights)


def pairwise_loss(maps: Tensor, labels: Tensor) -> Tensor:
    """Binary cross-entropy of 10·cos over pairs of a query's and a support's cell, but for background with itself."""
    unit = F.normalize(maps, dim=4)
    logits = 10 * unit[:, 0].flatten(1, 2) @ unit[:, 1:].flatten(1, 3).mT
    query, support = labels[:, 0].flatten(1)[:, :, None], labels[:, 1:].flatten(1)[:, None]
    counted = ((query == 1) | (support == 1)) & (query != VOID) & (support != VOID)
    entropy = F.binary_cross_entropy_with_logits(logits, (query == support).float(), counted.float(), reduction="sum")
    return entropy / counted.sum().clamp(min=1)
