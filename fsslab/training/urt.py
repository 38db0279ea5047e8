"""Meta-training URT's attention over a frozen bank."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsslab.backbones.bank import GENERAL_DOMAIN, Bank
from fsslab.classification.urt import Attention, bank_identity, stacked_embeddings
from fsslab.data.classification import ClassificationDataset
from fsslab.data.dataset import Item
from fsslab.optim import SAM
from fsslab.optim.passes import Loss
from fsslab.ranks import share
from fsslab.runtime import seeded, upload
from fsslab.storage import Record, save_tensors
from fsslab.training.job import Job
from fsslab.training.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class URTRecipe(Recipe):
    """The published settings. A batch counts episodes."""

    steps: int = 10_000
    batch_size: int = 1
    lr: float = 0.01
    schedule: str = "cosine"
    validate_every: int = 0


class URTJob(Job):
    """Draws varying-way varying-shot episodes: half from ImageNet if it is there, and the rest evenly."""

    model: Attention
    checkpoint_format = "urt"

    def __init__(self, bank: Bank, domains: Sequence[ClassificationDataset], recipe: URTRecipe) -> None:
        self.bank, self.domains, self.datasets, self.recipe = bank, domains, list(domains), recipe
        odds = np.array([max(len(domains) - 1, 1) if data.name == GENERAL_DOMAIN else 1 for data in domains])
        self.chances, self.device = odds / odds.sum(), recipe.runtime.device
        with seeded(recipe.seed):
            self.model = Attention(bank).to(self.device)
        self.record = recipe.record | {"bank": bank_identity(bank), "data": [data.record for data in domains]}

    def __cache_key__(self) -> Any:
        return super().__cache_key__(), self.bank, self.chances

    def new_optimiser(self) -> SAM:
        return SAM(
            self.model,
            torch.optim.Adam(self.model.parameters(), self.recipe.lr, weight_decay=1e-5, fused=True),
        )

    def losses(self, step: int) -> list[Loss]:
        random = np.random.default_rng([self.recipe.seed, 1, step])
        chosen = random.choice(len(self.domains), self.recipe.batch_size, p=self.chances).tolist()
        return list(share([partial(self._loss, self.domains[i], int(random.integers(2**31))) for i in chosen]))

    def validate(self) -> None:
        return None

    def save(self, path: Path, training: Record) -> None:
        record = {"bank": bank_identity(self.bank), "training": training}
        save_tensors(path, "urt", self.model.state_dict(), record, half=self.recipe.half)

    def _loss(self, data: ClassificationDataset, seed: int) -> Tensor:
        (episode,) = data.episodes(count=1, seed=seed)
        labels = list(dict.fromkeys(item.label for item in episode.support))

        def encode(items: Sequence[Item]) -> tuple[Tensor, Tensor]:
            targets = torch.eye(len(labels))[[labels.index(item.label) for item in items]]
            return stacked_embeddings(self.bank, [data.image(item) for item in items]), upload(targets, self.device)

        return self.model.loss(*encode(episode.support), *encode(episode.query)) / self.recipe.batch_size
