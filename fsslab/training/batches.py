"""Batches of labelled images, addressed by step."""

import math
import os
import sys
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from fsslab import ranks
from fsslab.backbones.architectures import Preprocessing
from fsslab.data.dataset import Dataset, Item
from fsslab.graphs import Replay
from fsslab.runtime import choose_batch_size, upload, uses_batched_paths
from fsslab.training.augmentation import augment
from fsslab.training.job import batch_indices

Batch = tuple[Tensor, Tensor]
"""(B, H, W, 3) pixels of 0-255, and each one's class number."""


class ResizedBatches(torch.utils.data.Dataset[list[Batch]]):
    """Item t holds step t's batch of each domain. Every image of a domain is equally likely."""

    part = slice(None)
    """Of each batch, what this rank reads."""

    def __init__(
        self, domains: Sequence[Dataset], sizes: Sequence[int], preprocessing: Preprocessing, seed: int
    ) -> None:
        self.domains, self.sizes, self.preprocessing, self.seed = domains, sizes, preprocessing, seed
        self.starts = [np.cumsum([0, *data.counts.values()]) for data in domains]

    def __getitem__(self, step: int) -> list[Batch]:
        return [self._read_batch(domain, step) for domain in range(len(self.domains))]

    def get_indices(self, domain: int, step: int) -> np.ndarray:
        """Return the indices, among all images of a domain, of those that this rank reads at ``step``."""
        return np.array(batch_indices(int(self.starts[domain][-1]), self.sizes[domain], step, self.seed)[self.part])

    def _read_batch(self, domain: int, step: int) -> Batch:
        data = self.domains[domain]
        starts = self.starts[domain]
        labels = list(data.classes)
        indices = self.get_indices(domain, step)
        class_indices = starts.searchsorted(indices, side="right") - 1
        items = [
            Item(labels[class_index], data.classes[labels[class_index]][offset])
            for class_index, offset in zip(class_indices, indices - starts[class_indices], strict=True)
        ]
        pixels = torch.stack([self.preprocessing.resize(data.image(item)) for item in items])
        return pixels, torch.from_numpy(class_indices)


def augmented_batches(batches: ResizedBatches, steps: range, device: torch.device) -> Iterator[list[Batch]]:
    """Yield this rank's augmented batch of each domain, on ``device``, for each of the consecutive ``steps``."""
    batches.part = slice(ranks.rank(), None, ranks.size())
    generator = torch.Generator()
    replay = Replay() if uses_batched_paths(device) else None
    load_batches = _load_through_device_cache if _can_cache_on_device(batches, device) else _load_from_files
    for step, domains in zip(steps, load_batches(batches, steps, device), strict=True):
        generator.manual_seed(int(np.random.default_rng([batches.seed, 1, step, ranks.rank()]).integers(2**62)))
        yield [(augment(pixels, generator, replay), class_indices) for pixels, class_indices in domains]


def _load_from_files(batches: ResizedBatches, steps: range, device: torch.device) -> Iterator[list[Batch]]:
    """Worker processes read ahead for an accelerator; on a CPU they would only compete with the model.

    They are forked, and so used only on Linux: any other start method would run the user's script again.
    """
    worker_count = min(8, os.cpu_count() or 1) if device.type != "cpu" and sys.platform == "linux" else 0
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=steps,
        num_workers=worker_count,
        multiprocessing_context="fork" if worker_count else None,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),
    )
    for domains in loader:
        yield [(upload(pixels, device), upload(class_indices, device)) for pixels, class_indices in domains]


def _can_cache_on_device(batches: ResizedBatches, device: torch.device) -> bool:
    """Return whether all resized images fit in a quarter of the free memory. One of several ranks sees only some."""
    image_count = sum(int(starts[-1]) for starts in batches.starts)
    image_bytes = batches.preprocessing.resize(np.zeros((1, 1, 3), np.uint8)).nbytes
    return ranks.size() == 1 and choose_batch_size(device, 2 * image_bytes, image_count) == image_count


def _load_through_device_cache(batches: ResizedBatches, steps: range, device: torch.device) -> Iterator[list[Batch]]:
    """Read files until every domain has been through a whole epoch, and after that the copies on the device."""
    image_counts = [int(starts[-1]) for starts in batches.starts]
    first_cached_step = max(
        math.ceil((math.ceil(steps.start * batch_size / image_count) + 1) * image_count / batch_size)
        for image_count, batch_size in zip(image_counts, batches.sizes, strict=True)
    )
    if first_cached_step >= steps.stop:
        yield from _load_from_files(batches, steps, device)
        return
    caches: dict[int, list[Tensor]] = {}
    file_steps = range(steps.start, first_cached_step)
    for step, domains in zip(file_steps, _load_from_files(batches, file_steps, device), strict=True):
        for domain, batch in enumerate(domains):
            if domain not in caches:
                caches[domain] = [tensor.new_empty(image_counts[domain], *tensor.shape[1:]) for tensor in batch]
            indices = upload(batches.get_indices(domain, step), device)
            for cache, tensor in zip(caches[domain], batch, strict=True):
                cache.index_copy_(0, indices, tensor)
        yield domains
    for step in range(first_cached_step, steps.stop):
        indices_by_domain = [upload(batches.get_indices(domain, step), device) for domain in caches]
        yield [
            (pixels[indices], class_indices[indices])
            for (pixels, class_indices), indices in zip(caches.values(), indices_by_domain, strict=True)
        ]
