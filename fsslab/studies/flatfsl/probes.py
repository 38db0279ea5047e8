"""Numbers taken from a bank's backbones on one replicate's images, for ``Study.measure``."""

import copy
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsslab import analysis
from fsslab.backbones.embedder import Embedder
from fsslab.backbones.heads import stored_head
from fsslab.data.dataset import Item
from fsslab.optim import Ball
from fsslab.optim.passes import shifted
from fsslab.runtime import Runtime
from fsslab.storage import Record

Members = dict[str, Path]
_BATCH = 64


def curvature(members: Members, data: Any, replicate: int, *, images: int, probes: int) -> Record:
    """Of a domain's own backbone and head, under the cross-entropy of its training images."""
    model, batches = _training_problem(members[data.name], data, replicate, images)
    (top,) = analysis.top_eigenvalues(model, _loss, batches, tolerance=0.05, seed=replicate)
    return {
        "trace": analysis.hessian_trace(model, _loss, batches, probes=probes, seed=replicate).value,
        "top": top.value,
    }


def training_error(members: Members, data: Any, replicate: int, *, images: int, rho: float) -> Record:
    """In percent: at the weights, and after SAM's ascent of ρ, which stands for the ``worst`` point of the ball."""
    model, batches = _training_problem(members[data.name], data, replicate, images)

    @torch.no_grad()
    def error() -> float:
        return 100 * float(torch.cat([model(x).argmax(1) != y for x, y in batches]).float().mean())

    for batch in batches:
        (_loss(model, batch) * len(batch[0])).backward()
    ball, plain = Ball(model.parameters(), rho), error()
    with shifted(ball.parameters, ball.prepare()([p.grad for p in ball.parameters if p.grad is not None])):
        return {"plain": plain, "worst": error()}


def divergence(member: Path, data: Any, replicate: int, *, source: Any, images: int) -> Record:
    """Between a backbone's training domain and another, in its own embedding."""
    sides = [_embedder(member).embed([d.image(item) for item in _sample(d, replicate, images)]) for d in (source, data)]
    return {"proxy": analysis.proxy_distance(*sides), "mmd": analysis.mmd(*sides, permutations=1).value}


@lru_cache(maxsize=4)
def _embedder(checkpoint: Path) -> Embedder:
    return Embedder.load(checkpoint, None, None, Runtime.choose(precision="float32"))


def _sample(data: Any, replicate: int, images: int) -> list[Item]:
    """A class at random, then one of its images, so that a huge data set is never listed."""
    random, labels = np.random.default_rng(replicate), list(data.classes)
    drawn = (labels[i] for i in random.integers(len(labels), size=images))
    return [Item(label, data.classes[label][int(random.integers(len(data.classes[label])))]) for label in drawn]


def _training_problem(checkpoint: Path, data: Any, replicate: int, images: int) -> tuple[nn.Module, list[Any]]:
    embedder, items = _embedder(checkpoint), _sample(data, replicate, images)
    model = nn.Sequential(copy.deepcopy(embedder.network), stored_head(embedder.head)).to(embedder.runtime.device)
    pixels = embedder.batch([data.image(item) for item in items])
    labels = torch.tensor([list(data.classes).index(item.label) for item in items], device=pixels.device)
    return model.eval().requires_grad_(), list(zip(pixels.split(_BATCH), labels.split(_BATCH), strict=True))


def _loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1])
