"""HSNet (Min, Kang and Cho, 2021): no adaptation, and one pass for each shot."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from fsslab.data.images import Picture, Size, as_size, resize_image
from fsslab.data.masks import resize_mask
from fsslab.errors import InputError, require_choice, require_count
from fsslab.protocols import SegmentationTask
from fsslab.runtime import Runtime, choose_batch_size
from fsslab.segmentation.checkpoint import BUNDLED, load_network
from fsslab.segmentation.head import Pairs
from fsslab.segmentation.method import Predictor, Segmenter, source_record
from fsslab.segmentation.network import Network, Shots
from fsslab.storage import PathLike, Record
from fsslab.storage.hashing import tensors_digest

SIZE_LIMITS = 32, 1024
VOTES = ("hsnet", "majority", "mean")
_DEFAULT_BATCH_SIZE = 5
_MAX_BATCH_SIZE = 20


class HSNet(Segmenter):
    """A trained network as a method.

    Args:
        vote: How shots are combined. ``hsnet`` is the published rule: a pixel needs half of the image's
            *highest* vote count. ``majority`` needs half of the shots, and ``mean`` averages probabilities.
        batch_size: Shots that go through the head together, in an evaluation those of several episodes. By default
            one on a CPU and five on a GPU, where the batched paths take up to 20 if the free memory allows.
        source: The checkpoint's record of its training.
    """

    def __init__(
        self,
        network: Network,
        image_size: int | Size,
        vote: str = "hsnet",
        batch_size: int | None = None,
        source: Record | None = None,
    ) -> None:
        require_choice("vote", vote, VOTES)
        runtime = network.backbone.runtime
        self.network, self.size, self.vote = network, as_size(image_size, *SIZE_LIMITS), vote
        if batch_size is None:
            batch_size = choose_pair_count(network, self.size, _MAX_BATCH_SIZE, _DEFAULT_BATCH_SIZE)
        self.batch_size = batch_size
        require_count("batch_size", self.batch_size)
        self.record = runtime.record | {
            "name": "hsnet",
            "backbone": network.backbone.name,
            "weights": [network.backbone.fingerprint, tensors_digest(network.state_dict())],
            "image_size": self.size,
            "vote": vote,
        }
        self.record |= source_record(source)

    def get_episode_batch_size(self, support_count: int) -> int:
        """Return how many episodes with ``support_count`` shots ``predict_batch`` should receive at once."""
        return max(self.batch_size // support_count, 1)

    @torch.inference_mode(False)
    @torch.no_grad()
    def predict_batch(self, tasks: Sequence[SegmentationTask]) -> list[np.ndarray]:
        """Predict each task's query from its own supports alone, in passes that the tasks share.

        Args:
            tasks: Episodes whose queries have one size.

        Returns:
            One boolean mask of that size for each task.
        """
        predictions = []
        for _, group in groupby(tasks, key=lambda task: len(task.images)):
            predictions.append(self._predict_equal_shots(list(group)))
        return list(torch.cat(predictions).cpu().numpy())

    def _predict_equal_shots(self, tasks: Sequence[SegmentationTask]) -> Tensor:
        """Return the (tasks, height, width) masks of tasks that have the same number of shots."""
        images: list[np.ndarray] = []
        masks = []
        for task in tasks:
            task_images, task_masks = self._read(task.images, task.masks)
            images += task_images
            masks += task_masks
        shots = self._create_shots(images, masks)
        network, _ = self._adapt([shots], len(tasks))
        features = network.extract_features([resize_image(task.query, self.size) for task in tasks])
        shot_count = len(tasks[0].images)
        queries = _repeat_queries(network.prepare_queries(features, shots.masks), shot_count)
        logits = network(Pairs(queries, network.prepare_supports(shots), shots.masks), tasks[0].query.shape[:2])
        margins = (logits[:, 1] - logits[:, 0]).unflatten(0, (len(tasks), shot_count))
        return combine([margins.movedim(1, 0)], shot_count, self.vote)

    def _create_shots(self, images: list[np.ndarray], masks: list[np.ndarray]) -> Shots:
        images = [resize_image(image, self.size) for image in images]
        return self.network.create_shots(images, [resize_mask(mask, self.size) for mask in masks])

    def _fit(self, images: list[np.ndarray], masks: list[np.ndarray]) -> Predictor:
        chunks = [slice(start, start + self.batch_size) for start in range(0, len(images), self.batch_size)]
        batches = [self._create_shots(images[chunk], masks[chunk]) for chunk in chunks]
        network, losses = self._adapt(batches, 1)
        return NetworkPredictor(self, network, batches, losses)

    def _adapt(self, batches: list[Shots], episode_count: int) -> tuple[Network, list[float]]:
        """Return the network for these supports, and their total loss before each fine-tuning step.

        ``batches`` holds either the shots of one episode, or one batch with the shots of each episode in turn.
        """
        return self.network, []


class NetworkPredictor(Predictor):
    """A network and its supports. ``losses`` holds the support loss before each fine-tuning step."""

    @torch.no_grad()
    def __init__(self, method: HSNet, network: Network, batches: list[Shots], losses: list[float]) -> None:
        self.network = network
        self.losses = losses
        self.size = method.size
        self.vote = method.vote
        self._shot_count = sum(len(shots.targets) for shots in batches)
        self._supports = [(network.prepare_supports(shots), shots.masks) for shots in batches]

    def logits(self, image: Picture) -> Tensor:
        """(shots, 2, height, width) at the image's own size: background, then foreground."""
        return torch.cat(list(self._compute_logits(self.read_query(image))))

    def predict(self, image: Picture) -> np.ndarray:
        """A bool mask of the image's own height and width."""
        margins = (logits[:, 1] - logits[:, 0] for logits in self._compute_logits(self.read_query(image)))
        return combine(margins, self._shot_count, self.vote).cpu().numpy()

    @torch.no_grad()
    def _compute_logits(self, pixels: np.ndarray) -> Iterator[Tensor]:
        features = self.network.extract_features([resize_image(pixels, self.size)])
        query = self.network.prepare_queries(features, self._supports[0][1])
        for supports, masks in self._supports:
            yield self.network(Pairs(_repeat_queries(query, len(supports[0])), supports, masks), pixels.shape[:2])


def choose_pair_count(network: Network, image_size: Size, maximum: int, gpu_default: int) -> int:
    """Return how many query-support pairs, up to ``maximum``, one forward and backward pass should hold."""
    position_count = image_size[0] * image_size[1] / 64
    # The correlation and the features, with their gradients, once in PyTorch's allocator and once in a CUDA graph's.
    value_count = position_count * (10 * network.backbone.taps[0] * position_count + 100_000)
    pair_bytes = value_count * network.backbone.runtime.dtype.itemsize + 2e8
    return choose_batch_size(network.device, pair_bytes, maximum, 1 if network.device.type == "cpu" else gpu_default)


def _repeat_queries(pyramid: list[Tensor], shot_count: int) -> list[Tensor]:
    """Repeat each query of a batch ``shot_count`` times in a row."""
    return [level[:, None].expand(-1, shot_count, -1, -1, -1).flatten(0, 1).contiguous() for level in pyramid]


def combine(margins: Iterable[Tensor], shots: int, vote: str) -> Tensor:
    """Return (..., H, W) masks from batches of (shots, ..., H, W) foreground-minus-background logits."""
    votes = reduce(torch.add, ((batch.sigmoid() if vote == "mean" else batch > 0).sum(0) for batch in margins))
    return 2 * votes >= (votes.amax((-2, -1), keepdim=True).clamp(min=1) if vote == "hsnet" else shots)


def hsnet(
    *,
    checkpoint: PathLike | None = None,
    backbone: str | None = None,
    image_size: int | Size | None = None,
    vote: str = "hsnet",
    batch_size: int | None = None,
    device: str | None = None,
    precision: str = "auto",
) -> HSNet:
    """By default the bundled head, at the size that it was trained for."""
    checkpoint = checkpoint or BUNDLED / "hsnet.safetensors"
    network, record = load_network(checkpoint, backbone, Runtime.choose(device, precision))
    if network.spec:
        raise InputError(f"{checkpoint} was trained with adapters, which HSNet lacks. Use the method 'dfn'.")
    size = record["image_size"] if image_size is None else image_size
    return HSNet(network, size, vote, batch_size, record.get("training"))
