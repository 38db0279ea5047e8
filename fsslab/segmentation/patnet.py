"""PATNet (Lei et al., 2022), whose anchors are fine-tuned on each query."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fsslab.data.images import Picture, Size, resize_image
from fsslab.errors import InputError, require_count, require_positive
from fsslab.optim.descent import descend
from fsslab.runtime import Runtime
from fsslab.segmentation.anchors import AnchoredNetwork, compute_prototypes, project_features
from fsslab.segmentation.checkpoint import load_network
from fsslab.segmentation.hsnet import HSNet, combine
from fsslab.segmentation.method import Predictor
from fsslab.segmentation.network import Shots
from fsslab.storage import PathLike, Record


class PATNet(HSNet):
    """Adam lowers KL(softmax pₛ ‖ softmax p_q) between the support's and the query's stage-2 foreground prototypes.

    The released loss pools the query under an argmax, which gives the anchors no gradient. Ours pools it under the
    predicted probabilities.
    """

    network: AnchoredNetwork

    def __init__(
        self, network: AnchoredNetwork, size: int | Size, steps: int = 0, lr: float = 1e-3, source: Record | None = None
    ) -> None:
        super().__init__(network, size, source=source)
        require_count("steps", steps, least=0)
        require_positive("lr", lr)
        self.steps, self.lr = steps, lr
        self.record |= {"name": "patnet", "steps": steps, "lr": lr}

    def get_episode_batch_size(self, support_count: int) -> int:
        return 1

    def _fit(self, images: list[np.ndarray], masks: list[np.ndarray]) -> Predictor:
        return AnchorPredictor(
            self, [self._create_shots([image], [mask]) for image, mask in zip(images, masks, strict=True)]
        )


@dataclass
class AnchorPredictor(Predictor):
    method: PATNet
    shots: list[Shots]

    @torch.inference_mode(False)
    @torch.no_grad()
    def predict(self, image: Picture) -> np.ndarray:
        pixels = self.read_query(image)
        network = self.method.network
        query_features = network.extract_features([resize_image(pixels, self.method.size)])
        projections = [project_features(query_features, shot) for shot in self.shots]
        anchors = self.tune_anchors(query_features, projections)
        margins = (
            network(network.create_anchored_pairs(*projection, anchors), pixels.shape[:2]).diff(dim=1)[:, 0]
            for projection in projections
        )
        return combine(margins, len(projections), self.method.vote).cpu().numpy()

    def tune_anchors(self, query_features: list[Tensor], projections: list[tuple[list[Tensor], Shots]]) -> list[Tensor]:
        """Return a copy of the anchors, fine-tuned on one query and its ``project_features`` for each shot."""
        network = self.method.network
        fine = query_features[0][0].float()
        anchors = [anchor.detach().clone() for anchor in network.anchors]
        targets = [compute_prototypes(shot.features[0], shot.masks[0])[0, :, 1].log_softmax(1) for shot in self.shots]

        def compute_losses() -> Iterator[Tensor]:
            for projection, target in zip(projections, targets, strict=True):
                logits = network(network.create_anchored_pairs(*projection, anchors), fine.shape[1:3])
                foreground = logits.softmax(1)[0, 1].flatten()
                prototype = (F.normalize(foreground, p=1, dim=0, eps=1e-6) @ fine.flatten(1, 2)).log_softmax(1)
                yield F.kl_div(prototype, target, reduction="sum", log_target=True) / len(projections)

        descend(torch.optim.Adam(anchors, self.method.lr, fused=True), compute_losses, self.method.steps)
        return anchors


def patnet(
    *,
    checkpoint: PathLike | None = None,
    backbone: str | None = None,
    image_size: int | Size | None = None,
    steps: int = 50,
    lr: float = 1e-3,
    device: str | None = None,
    precision: str = "auto",
) -> PATNet:
    if not checkpoint:
        raise InputError(
            "No PATNet is bundled. Give a published `checkpoint`, or one from `fsslab train --method patnet`."
        )
    network, record = load_network(checkpoint, backbone, Runtime.choose(device, precision), AnchoredNetwork)
    return PATNet(network, image_size or record["image_size"], steps, lr, record.get("training"))
