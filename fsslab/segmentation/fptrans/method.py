"""A trained transformer as a method."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fsslab.data.images import Picture, resize_image
from fsslab.data.masks import resize_mask
from fsslab.errors import InputError, require_count, require_positive
from fsslab.optim.descent import descend
from fsslab.products import quick_products
from fsslab.runtime import Runtime
from fsslab.segmentation.dfn import DEFAULT_RATE
from fsslab.segmentation.fptrans.network import Transformer, load_transformer, margins
from fsslab.segmentation.method import Predictor, Segmenter, source_record
from fsslab.segmentation.network import cross_entropy
from fsslab.storage import PathLike, Record
from fsslab.storage.hashing import tensors_digest


class FPTrans(Segmenter):
    """A network with a DFN fine-tunes a copy of it on each support, whose shots serve as their own queries.

    The public code's random draws run on from one episode to the next. Here each prediction starts them from 0.
    """

    def __init__(
        self, network: Transformer, steps: int = 0, lr: float = DEFAULT_RATE, source: Record | None = None
    ) -> None:
        require_count("steps", steps, least=0)
        require_positive("lr", lr)
        self.network, self.steps, self.lr = network, steps if len(network.adapters) else 0, lr
        self.size = network.side, network.side
        settings = {"name": "fptrans", "weights": tensors_digest(network.state_dict()), "steps": self.steps, "lr": lr}
        self.record = settings | network.record | network.runtime.record | source_record(source)

    def _fit(self, images: list[np.ndarray], masks: list[np.ndarray]) -> "PromptPredictor":
        supports = np.stack([resize_image(image, self.size) for image in images])
        labels = np.stack([resize_mask(mask, self.size) for mask in masks])[None]
        return PromptPredictor(self, supports, labels, self._adapt(supports, labels) if self.steps else None)

    @torch.no_grad()
    def _adapt(self, supports: np.ndarray, masks: np.ndarray) -> nn.Module:
        """The DFN follows the encoder, which therefore runs once."""
        network, random = self.network, np.random.default_rng(0)
        features = network.encode(np.concatenate([supports[:1], supports])[None], masks, random)[0][:, 1:]
        adapters, truth = copy.deepcopy(network.adapters), torch.from_numpy(masks[0]).to(features)

        def loss() -> Iterator[Tensor]:
            maps = network.upsample(features, adapters)
            proxies = network.proxies(maps, masks, random).expand(len(supports), -1, -1)
            yield cross_entropy(margins(maps[0], proxies, self.size), truth, balanced=True).mean()

        descend(torch.optim.Adam(adapters.parameters(), self.lr, fused=True), loss, self.steps, replayable=False)
        return adapters


@dataclass
class PromptPredictor(Predictor):
    method: FPTrans
    images: np.ndarray
    masks: np.ndarray
    adapters: nn.Module | None

    @torch.no_grad()
    @quick_products()
    def predict(self, image: Picture) -> np.ndarray:
        pixels, network, random = self.read_query(image), self.method.network, np.random.default_rng(0)
        together = np.concatenate([resize_image(pixels, self.method.size)[None], self.images])[None]
        maps = network.upsample(network.encode(together, self.masks, random)[0], self.adapters)
        proxies = network.proxies(maps[:, 1:], self.masks, random)
        return (margins(maps[:, 0], proxies, pixels.shape[:2])[0] > 0).cpu().numpy()


def fptrans(
    *,
    checkpoint: PathLike | None = None,
    steps: int = 50,
    lr: float = DEFAULT_RATE,
    device: str | None = None,
    precision: str = "auto",
) -> FPTrans:
    if not checkpoint:
        raise InputError("No FPTrans is bundled. Give a `checkpoint` from `fsslab train --method fptrans`.")
    network, record = load_transformer(checkpoint, Runtime.choose(device, precision))
    return FPTrans(network, steps, lr, record["training"])
