"""Training a backbone by ERM, SAM, adaptive SAM or b-SAM."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsslab import ranks
from fsslab.backbones.architectures import FROM_SCRATCH
from fsslab.backbones.bank import DEFAULT_BACKBONE
from fsslab.backbones.embedder import Embedder
from fsslab.backbones.heads import HEADS
from fsslab.backbones.lora import LoRA
from fsslab.classification.ncc import NearestCentroid
from fsslab.data.classification import ClassificationDataset
from fsslab.data.images import Size
from fsslab.errors import InputError, require_choice
from fsslab.evaluation import evaluate
from fsslab.graphs import Replay
from fsslab.kernels import quicken
from fsslab.optim import SAM, Ball, BayesianSAM
from fsslab.optim.graphed import GraphedSAM, ReplayableLoss
from fsslab.optim.passes import Loss, Stepper
from fsslab.runtime import seeded, uses_batched_paths
from fsslab.storage import Record
from fsslab.training.batches import Batch, ResizedBatches, augmented_batches
from fsslab.training.job import Job, validation_record
from fsslab.training.recipe import Recipe

DEFAULT_RHO = {"erm": None, "sam": 0.05, "asam": 2.0, "bsam": 0.01}
_BSAM_PARTS, _LEAST_WAYS = 8, 5


@dataclass(frozen=True, kw_only=True)
class BackboneRecipe(Recipe):
    """By default a short fine-tuning of a pretrained backbone. SGD has momentum 0.9.

    Attributes:
        objective: ``erm``, ``sam``, ``asam`` or ``bsam``.
        rho: By default the objective's usual one, from ``DEFAULT_RHO``.
        prior_precision: b-SAM's regulariser, in place of ``weight_decay``.
        pretrained: Start from timm's weights. ``resnet18-84`` always starts from random ones, or from ``init``.
        batch_norm: ``running`` takes each batch's statistics, as the paper does, and ``frozen`` keeps the start's.
        lora_rank: Train LoRA factors alone, and merge them into the checkpoint.
        keep_start: Give a trained start back, with a warning, if it validates better than every later step.
        micro_batch: With b-SAM, each is one of its parts; by default there are eight.
    """

    steps: int = 1000
    batch_size: int = 32
    lr: float = 0.01
    schedule: str = "cosine"
    objective: str = "sam"
    rho: float | None = None
    weight_decay: float = 7e-4
    prior_precision: float = 10.0
    backbone: str | nn.Module | None = None
    pretrained: bool = True
    image_size: int | Size | None = None
    head: str = "linear"
    batch_norm: str = "running"
    lora_rank: int | None = None
    keep_start: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("objective", self.objective, DEFAULT_RHO)
        require_choice("head", self.head, HEADS)
        require_choice("batch_norm", self.batch_norm, ("running", "frozen"))

    def starting_backbone(self) -> Embedder:
        if self.init:
            return Embedder.load(self.init, self.backbone, self.image_size, self.runtime)
        stock = self.pretrained and self.backbone not in FROM_SCRATCH
        backbone = DEFAULT_BACKBONE if self.backbone is None else self.backbone
        return Embedder.create(backbone, self.image_size, self.runtime, None if stock else self.seed)


Domain = tuple[ClassificationDataset, ClassificationDataset | None]
"""What trains, and what validates."""


class BackboneJob(Job):
    """Cross-entropy through a head for each domain, validated by nearest centroid on episodes.

    A domain with fewer than five validation classes has no such episodes. If none has, the last step is kept.
    """

    recipe: BackboneRecipe
    checkpoint_format = "backbone"

    def __init__(self, domains: Sequence[Domain], recipe: BackboneRecipe, shares: Sequence[int] = (1,)) -> None:
        self.recipe, self.start = recipe, recipe.starting_backbone()
        self.domains = [data for data, _ in domains]
        for data in self.domains:
            if len(data.classes) < 2:
                raise InputError(f"{data.name} has one class to train on. Add another.")
        checks = [v for _, v in domains if v and recipe.validate_every and len(v.classes) >= _LEAST_WAYS]
        self.episodes = [v.episodes(count=recipe.validation_episodes, seed=recipe.seed) for v in checks]
        self.datasets = [*self.domains, *checks]
        self.may_keep_start = recipe.keep_start and bool(recipe.init or self.start.pretrained)
        with seeded(recipe.seed):
            network: Any = copy.deepcopy(self.start.network)
            quicken(network.to(memory_format=torch.channels_last))
            self.network = LoRA(network, recipe.lora_rank) if recipe.lora_rank else network.requires_grad_()
            self.heads = nn.ModuleList(HEADS[recipe.head](self.start.width, len(d.classes)) for d in self.domains)
        self.model = nn.ModuleDict({"network": self.network, "heads": self.heads}).to(self.start.runtime.device)
        self.batches = ResizedBatches(
            self.domains, [n * recipe.batch_size for n in shares], self.start.preprocessing, recipe.seed
        )
        self._stream: Iterator[list[Batch]] = iter(())
        self._next_step, self._replay = -1, Replay()
        start: Record = {
            "init": [self.start.fingerprint, self.start.trained_on],
            "data": [d.record for d in self.domains],
        }
        if isinstance(recipe.backbone, nn.Module):
            start["backbone"] = type(recipe.backbone).__name__
        self.record = recipe.record | start | validation_record(self.domains, checks)

    @property
    def domain_names(self) -> list[str]:
        return [data.name for data in self.domains]

    @property
    def divisible(self) -> bool:
        return self.recipe.objective != "bsam" and self.recipe.batch_size >= 2 * ranks.size()

    def new_optimiser(self) -> Stepper:
        recipe = self.recipe
        rho = (DEFAULT_RHO[recipe.objective] or 0) if recipe.rho is None else recipe.rho
        if recipe.objective == "bsam":
            prior: Record = {"samples": sum(map(len, self.domains)), "prior_precision": recipe.prior_precision}
            return BayesianSAM(self.model, lr=recipe.lr, rho=rho, seed=recipe.seed, **prior)
        ball = (
            None
            if recipe.objective == "erm"
            else Ball(self.model.parameters(), rho, adaptive=recipe.objective == "asam")
        )
        base = self._base_optimiser()
        is_graphed = isinstance(base, torch.optim.SGD) and uses_batched_paths(recipe.runtime.device)
        return (GraphedSAM if is_graphed else SAM)(self.model, base, ball)

    def losses(self, step: int) -> list[Loss]:
        recipe = self.recipe
        if recipe.batch_norm == "frozen":
            for module in self.network.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.eval()
        if step != self._next_step:
            self._stream = augmented_batches(self.batches, range(step, recipe.steps), self.start.runtime.device)
        batches, self._next_step = next(self._stream), step + 1
        default = min(_BSAM_PARTS, max(recipe.batch_size // 2, 1)) if recipe.objective == "bsam" else 1
        parts = -(-min(len(x) for x, _ in batches) // recipe.micro_batch) if recipe.micro_batch else default
        return [self._create_loss([(x[i::parts], y[i::parts]) for x, y in batches], step) for i in range(parts)]

    def validate(self) -> float | None:
        if not self.episodes:
            return None
        method = NearestCentroid({"trained": self._trained()})
        return float(np.mean([evaluate(method, episodes, progress=False).score for episodes in self.episodes]))

    def save(self, path: Path, training: Record) -> None:
        if unchanged := training.get("kept_step") == 0:
            names = ", ".join(data.name for data in self.domains)
            message = f"Training on {names} validated worse than its start, which is kept."
            warnings.warn(f"{message} Try more `steps`, a lower `lr` or batch_norm='frozen'.", stacklevel=2)
        (self.start if unchanged else self._trained()).save(path, training, half=self.recipe.half)

    def _base_optimiser(self) -> Any:
        parameters = [p for part in (self.network, self.heads) for p in part.parameters() if p.requires_grad]
        return torch.optim.SGD(
            parameters, self.recipe.lr, momentum=0.9, weight_decay=self.recipe.weight_decay, fused=True
        )

    def _create_loss(self, batches: list[Batch], step: int) -> Loss:
        return ReplayableLoss(partial(self._loss, step=step), batches, self.model, self._replay)

    def _loss(self, batches: list[Batch], step: int) -> Tensor:
        with self.start.runtime.autocast():
            features = self.network(self.start.preprocessing.normalise(torch.cat([x for x, _ in batches])))
        parts = features.float().split([len(x) for x, _ in batches])
        return torch.stack(
            [
                self._domain_loss(i, part, batch, step) * len(part) / self.batches.sizes[i]
                for i, (part, batch) in enumerate(zip(parts, batches, strict=True))
            ]
        ).sum()

    def _domain_loss(self, domain: int, features: Tensor, batch: Batch, step: int) -> Tensor:
        return F.cross_entropy(self.heads[domain](features), batch[1])

    @torch.no_grad()
    def _trained(self) -> Embedder:
        network, source = copy.deepcopy(self.start.network), self.network
        network.load_state_dict(
            source.network.state_dict() | source.merged_weights() if isinstance(source, LoRA) else source.state_dict()
        )
        earlier = self.start.trained_on
        latest = {data.name: list(dict.fromkeys([*data.classes, *earlier.get(data.name, ())])) for data in self.domains}
        trained_on = {name: classes for name, classes in earlier.items() if name not in latest} | latest
        head = (self.heads[0] if len(self.heads) == 1 else self.heads).state_dict()
        return replace(self.start, network=network, trained_on=trained_on, head=head)
