"""The batches of HSNet-style training. Jobs that share a loader share each step's backbone pass."""

from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import Tensor

from fsslab.data.dataset import Item
from fsslab.data.images import Size
from fsslab.data.segmentation.dataset import SegmentationDataset
from fsslab.runtime import get_free_bytes, upload
from fsslab.segmentation.network import Network, Shots
from fsslab.storage.memory_cache import BoundedCache

_DEVICE_MEMORY_FRACTION = 0.25


class ShotLoader:
    """Loads items at one size. On CUDA, decoded items stay on the device as bytes, in a quarter of the free memory."""

    def __init__(self, dataset: SegmentationDataset, image_size: Size, device: torch.device) -> None:
        self._dataset = dataset
        self._image_size = image_size
        self._device = device
        gigabytes = _DEVICE_MEMORY_FRACTION * get_free_bytes(device) / 2**30
        self._device_items: BoundedCache[tuple[Tensor, Tensor]] = BoundedCache(gigabytes)
        self._step = -1
        self._step_shots: dict[Hashable, Shots] = {}

    def read_ahead(self, items: Iterable[Item]) -> None:
        """Start decoding the items that are not on the device yet."""
        self._dataset.read_ahead([item for item in items if self._device_items.get(item) is None], self._image_size)

    def load_shots(self, network: Network, items: Sequence[Item], step: int) -> Shots:
        """Return ``items`` as a batch for ``network``. Within one ``step``, equal requests return the same tensors.

        Void pixels train as background, as in HSNet.
        """
        if step != self._step:
            self._step = step
            self._step_shots = {}
        key = network.backbone, network.position == "shallow", tuple(items)
        if key not in self._step_shots:
            self._step_shots[key] = self._create_shots(network, items)
        return self._step_shots[key]

    def _create_shots(self, network: Network, items: Sequence[Item]) -> Shots:
        if network.is_folded(self._image_size):
            device_images, device_masks = zip(*map(self._load_on_device, items), strict=True)
            return network.create_shots(torch.stack(device_images), torch.stack(device_masks))
        images, masks = zip(*(self._dataset.load(item, self._image_size) for item in items), strict=True)
        return network.create_shots(images, [mask == 1 for mask in masks])

    def _load_on_device(self, item: Item) -> tuple[Tensor, Tensor]:
        if cached := self._device_items.get(item):
            return cached
        image, mask = self._dataset.load(item, self._image_size)
        return self._device_items.put(item, (upload(image, self._device), upload(mask == 1, self._device)))
