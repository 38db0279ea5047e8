"""Numbers taken from one checkpoint on one replicate's images, for ``Study.measure``. All are in float32."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsslab import analysis
from fsslab.products import quick_products
from fsslab.runtime import Runtime
from fsslab.segmentation.checkpoint import load_network
from fsslab.segmentation.network import Network, Shots
from fsslab.storage import Record

Batch = list[tuple[Shots, Shots]]
"""Queries, each with one support, as batches of one."""


def domain_gap(checkpoint: Path, data: Any, replicate: int, *, source: Any, images: int) -> Record:
    """Between source and target, of the last adapted tap and of the encoder's code, each averaged over the image."""
    found: Record = {}
    theirs, ours = (
        _source_features(checkpoint, source, replicate, 2 * images),
        _pooled(checkpoint, data, replicate, images),
    )
    for part in ("backbone", "encoder"):
        similarity = analysis.domain_similarity(theirs[part], ours[part], seed=replicate)
        found |= {f"{part} {name}": getattr(similarity, name) for name in ("value", "floor", "ceiling", "relative")}
    return found | {"mmd": analysis.mmd(theirs["encoder"], ours["encoder"], permutations=1).value}


@torch.no_grad()
def stem_similarity(checkpoint: Path, data: Any, replicate: int, *, images: int) -> Record:
    """Unbiased CKA, over images, of the stem's output with each stage's last tap before and after its adapter."""
    network, size = _network(checkpoint)
    pixels = [data.load(episode.query[0], size)[0] for episode in _episodes(data, replicate, images)]
    stem = torch.cat([network.backbone.lower(image, stem_only=True) for image in pixels])
    plain = [network.features(image) for image in pixels]
    sides = {"backbone": plain, "adapter": [network.apply_adapters(features) for features in plain]}
    return {
        f"stage {level + 2}, {side}": analysis.cka(stem, torch.stack([p[level][-1] for p in pyramids]), unbiased=True)
        for level in range(3)
        for side, pyramids in sides.items()
    }


@torch.no_grad()
def direction_gains(checkpoint: Path, data: Any, replicate: int, *, source: Any, images: int) -> Record:
    """‖(I + W)v‖ for unit directions v of each stage's features, averaged over the stages.

    The specific direction joins the two domains' mean features. The shared ones are the eight principal
    directions within the domains, once that one is projected out.
    """
    network, _ = _network(checkpoint)
    sides = [[query.features for query, _ in _batch(checkpoint, d, replicate, images)] for d in (source, data)]
    gains = []
    for level, adapter in enumerate(network.adapters):
        cells = [torch.cat([features[level][0, -1].flatten(0, 1) for features in side]) for side in sides]
        specific = F.normalize(cells[0].mean(0) - cells[1].mean(0), dim=0)
        within = torch.cat([side - side.mean(0) for side in cells])
        within -= torch.outer(within @ specific, specific)
        shared = torch.linalg.eigh(within.mT @ within).eigenvectors[:, -8:].mT.contiguous()
        gains.append([float(adapter(v).norm(dim=1).mean()) for v in (specific[None], shared)])
    specific_gain, shared_gain = torch.tensor(gains).mean(0).tolist()
    return {"specific": specific_gain, "shared": shared_gain}


def fluctuation(
    checkpoint: Path, data: Any, replicate: int, *, images: int, draws: int, loss: str, only: Any
) -> Record:
    """The loss's mean rise under Gaussian noise of deviation 0.01 on the trained weights, or ``only`` on some."""
    arguments = _objective(checkpoint, data, replicate, images, loss)
    return {"rise": analysis.loss_fluctuation(*arguments, parameters=only, draws=draws, seed=replicate).value}


def surface(checkpoint: Path, data: Any, replicate: int, *, images: int, points: int, loss: str) -> Record:
    """The loss at each "x y" of a plane through the adapters' weights, and its mean ``rise`` above the centre."""
    network, function, batches = _objective(checkpoint, data, replicate, images, loss)
    plane = analysis.loss_landscape(
        network, function, batches, dimensions=2, points=points, parameters=["adapters"], seed=replicate
    )
    with torch.no_grad():
        rise = plane["loss"].mean() - float(function(network, batches[0]))
    return {f"{x:g} {y:g}": value for x, y, value in plane.itertuples(index=False)} | {"rise": rise}


@lru_cache(maxsize=3)
def _network(checkpoint: Path) -> tuple[Network, tuple[int, int]]:
    network, record = load_network(checkpoint, None, Runtime.choose(precision="float32"))
    return network.requires_grad_(), tuple(record["image_size"])


def _episodes(data: Any, replicate: int, images: int) -> list[Any]:
    """One-shot episodes of distinct queries."""
    drawn = data.episodes(1, (replicate + 1) * images)[replicate * images :]
    return list({episode.query[0].name: episode for episode in drawn}.values())


def _batch(checkpoint: Path, data: Any, replicate: int, images: int) -> Batch:
    network, size = _network(checkpoint)

    def load_shot(items: Any) -> Shots:
        image, mask = data.load(items[0], size)
        return network.create_shots([image], [mask == 1])

    return [(load_shot(episode.query), load_shot(episode.support)) for episode in _episodes(data, replicate, images)]


@torch.no_grad()
def _pooled(checkpoint: Path, data: Any, replicate: int, images: int) -> dict[str, Tensor]:
    (network, _), batch = _network(checkpoint), _batch(checkpoint, data, replicate, images)
    last_taps = [network.apply_adapters(query.features)[-1][:, -1].mean((1, 2)) for query, _ in batch]
    with quick_products():
        pairs = (network.create_pairs(query.features, support) for query, support in batch)
        codes = [network.hpn_learner.encode(pair).mean((1, 2)) for pair in pairs]
    return {"backbone": torch.cat(last_taps), "encoder": torch.cat(codes)}


_source_features = lru_cache(maxsize=1)(_pooled)


def _objective(checkpoint: Path, data: Any, replicate: int, images: int, loss: str) -> tuple[Network, Any, list[Batch]]:
    def function(network: Network, batch: Batch) -> Tensor:
        losses = [
            network.compute_losses(
                network.create_pairs(query.features, support), query.targets, balanced=loss == "balanced"
            )
            for query, support in batch
        ]
        return torch.cat(losses).mean()

    return _network(checkpoint)[0], function, [_batch(checkpoint, data, replicate, images)]
