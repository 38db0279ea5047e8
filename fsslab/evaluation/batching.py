"""Grouping episodes into batches, and loading the next batches while a method runs."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import cache
from typing import Any

import numpy as np

from fsslab.data.dataset import Item
from fsslab.data.episodes import Episodes
from fsslab.data.images import Size
from fsslab.data.segmentation.dataset import READER_POOL
from fsslab.errors import require_count
from fsslab.evaluation.scoring import LoadedEpisode, load_episode
from fsslab.protocols import is_batched_method
from fsslab.ranks import gathered
from fsslab.segmentation import Segmenter
from fsslab.storage.memory_cache import BoundedCache

_MIN_PREFETCHED_EPISODES = 8
_MIN_PREFETCHED_BATCHES = 2

Batch = tuple[int, ...]
"""The indices of episodes that run together."""


def create_batches(method: Any, episodes: Episodes, size: Size | None) -> list[Batch]:
    """Partition the episodes into batches, in the order in which to run them. Every rank gets the same list.

    A batched method's episodes are sorted by support count, so that a batch needs little padding. Segmentation episodes
    are then sorted by class: those of one class share images, which are then still in the caches.
    """
    is_segmentation = episodes.data.task == "segmentation"
    is_batched = is_batched_method(method) and (size is not None or not is_segmentation)
    indices = list(range(len(episodes)))
    if is_segmentation and (is_batched or isinstance(method, Segmenter)):
        indices.sort(key=lambda index: episodes[index].query[0].label)
    if not is_batched:
        return [(index,) for index in indices]

    @cache
    def get_batch_size(support_count: int) -> int:
        batch_size = min(gathered(method.get_episode_batch_size(support_count)))  # free memory differs between ranks
        require_count("The result of `get_episode_batch_size`", batch_size)
        return batch_size

    indices.sort(key=lambda index: -len(episodes[index].support))
    batches = []
    start = 0
    while start < len(indices):
        stop = start + get_batch_size(len(episodes[indices[start]].support))
        batches.append(tuple(indices[start:stop]))
        start = stop
    return batches


class EpisodeLoader:
    """Loads episodes, those of ``prefetched_batches`` in threads and ahead of their use.

    Args:
        episodes: All episodes of the evaluation.
        size: The size to which segmentation images are resized, if any.
        prefetched_batches: The batches that this process will run, in order. If empty, no thread is used.
        reduce_image: The classifier's ``reduce_image``, if it has one. An episode then holds no full-size photo.
    """

    def __init__(
        self,
        episodes: Episodes,
        size: Size | None,
        prefetched_batches: Sequence[Batch],
        reduce_image: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        self._reduce_image = reduce_image
        self._reduced_images: BoundedCache[np.ndarray] = BoundedCache(0.25)
        self._episodes = episodes
        self._size = size
        self._batches = prefetched_batches
        self._positions = {batch: position for position, batch in enumerate(prefetched_batches)}
        self._futures: dict[int, Future[LoadedEpisode]] = {}

    def prefetch(self, batch: Batch) -> None:
        """Start loading ``batch`` and the batches that follow it, and discard all other prefetched episodes."""
        if batch not in self._positions:
            return
        start = self._positions[batch]
        stop = start + 1 + max(_MIN_PREFETCHED_BATCHES, _MIN_PREFETCHED_EPISODES // len(batch))
        self._futures = {
            index: self._futures.get(index) or READER_POOL.submit(self._read, index)
            for upcoming_batch in self._batches[start:stop]
            for index in upcoming_batch
        }

    def load(self, index: int) -> LoadedEpisode:
        """Return the episode at ``index``. Each call returns new copies of its images."""
        future = self._futures.pop(index, None)
        return future.result() if future else self._read(index)

    def _read(self, index: int) -> LoadedEpisode:
        return load_episode(self._episodes.data, self._episodes[index], self._size, self._load_image)

    def _load_image(self, item: Item) -> np.ndarray:
        if (reduced := self._reduced_images.get(item)) is not None:
            return reduced
        pixels = self._episodes.data.image(item)
        reduced = self._reduce_image(pixels) if self._reduce_image else pixels
        return pixels if reduced is pixels else self._reduced_images.put(item, reduced)
