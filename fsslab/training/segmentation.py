"""Source training of HSNet, the DFN and PATNet, on 1-shot episodes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from fsslab.backbones.pyramid import stock_pyramid
from fsslab.data.dataset import Item
from fsslab.data.images import Size, as_size
from fsslab.data.segmentation.dataset import SegmentationDataset
from fsslab.errors import InputError, require_choice
from fsslab.graphs import Replay
from fsslab.optim import SAM, SingularValues
from fsslab.optim.passes import Loss
from fsslab.runtime import seeded
from fsslab.segmentation.adapters import AdapterSpec
from fsslab.segmentation.anchors import AnchoredNetwork
from fsslab.segmentation.checkpoint import PAPER_BACKBONE, PAPER_SIZE, load_network, save_network
from fsslab.segmentation.hsnet import SIZE_LIMITS, HSNet, choose_pair_count
from fsslab.segmentation.network import Network, Shots
from fsslab.segmentation.patnet import PATNet
from fsslab.storage import Record
from fsslab.storage.hashing import tensors_digest
from fsslab.training.episodic import EpisodicJob, EpisodicRecipe
from fsslab.training.shot_loader import ShotLoader


@dataclass(frozen=True, kw_only=True)
class SegmentationRecipe(EpisodicRecipe):
    """The defaults are the DFN paper's, which leaves the number of steps open.

    Attributes:
        loss: ``plain`` cross-entropy, or ``balanced`` between foreground and background. On small images, where
            objects cover few cells, the plain loss can take thousands of steps to predict any foreground.
        cache_gb: Memory for frozen features on a CPU. A GPU computes them again at each step.
    """

    batch_size: int = 20
    loss: str = "plain"
    image_size: int | Size = PAPER_SIZE
    cache_gb: float = 2.0


@dataclass(frozen=True, kw_only=True)
class PATNetRecipe(SegmentationRecipe):
    adapter: AdapterSpec | dict[str, Any] | str | None = "none"


class SegmentationJob(EpisodicJob):
    model: Any
    recipe: SegmentationRecipe
    checkpoint_format = "segmenter"
    kind: ClassVar[type[Network]] = Network

    def __init__(self, data: SegmentationDataset, validation: Any, recipe: SegmentationRecipe) -> None:
        require_choice("loss", recipe.loss, ("plain", "balanced"))
        super().__init__(data, validation, recipe, as_size(recipe.image_size, *SIZE_LIMITS))
        self.loader = ShotLoader(data, self.size, self.model.device)
        # On a CPU this is one episode, which stays in the processor's cache.
        pair_count = choose_pair_count(self.model, self.size, recipe.batch_size, recipe.batch_size)
        self._micro_batch = recipe.micro_batch or pair_count
        self._replay = Replay()

    @property
    def waits_for_side_stream(self) -> bool:
        return isinstance(self.perturbation, SingularValues)

    def new_optimiser(self) -> SAM:
        return SAM(self.model, torch.optim.Adam(self.model.parameters(), self.recipe.lr, fused=True), self.perturbation)

    def losses(self, step: int) -> list[Loss]:
        if isinstance(self.perturbation, SingularValues):
            self.perturbation.start_decomposition()  # on CUDA it runs beside the backbone and the first pass
        episodes = self.episodes_of(step)
        compute_loss: Callable[..., Tensor] = self._compute_loss
        if self.model.is_replayed(self.size):
            compute_loss = partial(self._replay.loss, compute_loss, module=self.model)
        losses: list[Loss] = []
        for start in range(0, len(episodes), self._micro_batch):
            query_items, support_items = zip(*episodes[start : start + self._micro_batch], strict=True)
            queries = self.loader.load_shots(self.model, query_items, step)
            supports = self.loader.load_shots(self.model, support_items, step)
            losses.append(partial(compute_loss, queries.features, queries.targets, supports))
        return losses

    def save(self, path: Path, training: Record) -> None:
        save_network(path, self.model, self.size, training, half=self.recipe.half)

    def _method(self) -> HSNet:
        return HSNet(self.model, self.size)

    def _start(self, spec: AdapterSpec | None) -> tuple[Network, Record]:
        recipe = self.recipe
        earlier, record = (
            load_network(recipe.init, recipe.backbone, recipe.runtime, None) if recipe.init else (None, {})
        )
        backbone = stock_pyramid(record.get("backbone") or recipe.backbone or PAPER_BACKBONE, recipe.runtime)
        with seeded(recipe.seed):
            network = self.kind(backbone, spec, recipe.cache_gb)
        if earlier is None:
            return network, {"backbone": backbone.name, "init": None}
        weights = earlier.state_dict()
        kept = {name: tensor for name, tensor in weights.items() if earlier.spec == spec or "adapters" not in name}
        network.load_state_dict(kept, strict=False)
        start = {"weights": tensors_digest(weights), "training": record.get("training")}
        return network, {"backbone": backbone.name, "init": start}

    def _read_ahead(self, items: Iterable[Item]) -> None:
        self.loader.read_ahead(items)

    def _compute_loss(self, query_features: list[Tensor], targets: Tensor, supports: Shots) -> Tensor:
        pairs = self.model.create_pairs(query_features, supports)
        losses = self.model.compute_losses(pairs, targets, balanced=self.recipe.loss == "balanced")
        return losses.sum() / self.recipe.batch_size


class PATNetJob(SegmentationJob):
    kind = AnchoredNetwork

    def _method(self) -> HSNet:
        return PATNet(self.model, self.size)

    def _start(self, spec: AdapterSpec | None) -> tuple[Network, Record]:
        if spec:
            raise InputError("PATNet has anchors in place of adapters. Leave `adapter` out.")
        network, record = super()._start(spec)
        return network, record | {"method": "patnet"}
