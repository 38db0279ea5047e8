"""Running a fitted probe and refiner on queries of any size, in batches on an accelerator."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, chain, groupby
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fsslab.data.images import Picture, pictures, resize_image
from fsslab.data.prefetch import group_by_cost, map_in_threads
from fsslab.predictors import State
from fsslab.products import inner_products, quick_products
from fsslab.runtime import choose_batch_size
from fsslab.segmentation.auto.batching import start_download, upload_images
from fsslab.segmentation.auto.encoder import TileEncoder
from fsslab.segmentation.auto.probe import Probe
from fsslab.segmentation.auto.refiner import Refiner
from fsslab.segmentation.auto.tiles import Tiling, resize_strips
from fsslab.segmentation.method import Predictor

_MAX_BATCH_SIZE = 32
_MAX_SCORE_COUNT = 2**23
"""A query with more than this many classes × pixels is processed in strips."""


class Query(NamedTuple):
    """A decoded image, and the host's share of its preprocessing.

    Attributes:
        pixels: (height, width, 3) bytes.
        tilings: One or two candidates. An image larger than the supports may be sharper, or may show a wider scene.
        resized: With one candidate, its canvas. With two, the central tile of each.
    """

    pixels: np.ndarray
    tilings: list[Tiling]
    resized: list[np.ndarray]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.pixels, *self.resized))


class Prediction(NamedTuple):
    """A query's mask, and probabilities whose size does not depend on the number of classes.

    Attributes:
        mask: The result of ``predict``.
        probabilities: (height, width) for one class. Otherwise (2, height, width): that of the background, and the
            largest of the classes.
    """

    mask: np.ndarray
    probabilities: np.ndarray


@dataclass
class AutoPredictor(Predictor):
    """Stores no support image.

    Attributes:
        values: The mask values of the background and of each class; False and True if there is one class.
        zoom: The number of tiles along a support's side.
        field: The height and width, in a support's pixels, that one tile covers.
        landmarks: A sample of the supports' patch features.
    """

    encoder: TileEncoder
    probe: Probe
    refiner: Refiner
    values: np.ndarray
    zoom: float
    field: tuple[float, ...]
    landmarks: Tensor

    @property
    def device(self) -> torch.device:
        return self.landmarks.device

    def predict(self, image: Picture) -> np.ndarray:
        """Return a mask of the image's height and width: bool for one class, and otherwise in ``values``."""
        (summary,) = self._compute_summaries([self.load_query(image)], self._choose_batch_size())
        return self._create_prediction(summary[0].cpu().numpy()).mask

    def predict_many(self, images: Iterable[Picture]) -> Iterator[np.ndarray]:
        """Yield the result of ``predict`` for each image, in order.

        On a GPU, threads decode the images ahead, and the model processes them in batches.

        Args:
            images: Paths, Pillow images or (height, width[, channels]) arrays, of any sizes.
        """
        is_accelerated = self.device.type != "cpu"
        queries = map_in_threads(self.load_query, pictures(images), lambda query: query.nbytes, enabled=is_accelerated)
        return (prediction.mask for prediction in self.stream_predictions(queries))

    def choose(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the mask for a result of ``probabilities``."""
        return probabilities > 0.5 if probabilities.ndim == 2 else self.values[probabilities.argmax(0)]

    def probabilities(self, image: Picture) -> np.ndarray:
        """Return (height, width) for one class, and otherwise one such map per entry of ``values``; uncalibrated."""
        (probabilities,) = self._compute_probabilities([self.load_query(image)], self._choose_batch_size())
        return probabilities[0].cpu().numpy()

    def load_query(self, image: Picture) -> Query:
        """Decode and resize an image for ``stream_predictions``. It is thread-safe, and does not use the device."""
        pixels = self.read_query(image)
        sharper = self.encoder.create_tiling(self.zoom, self.zoom)
        wider = self.encoder.create_tiling(pixels.shape[0] / self.field[0], pixels.shape[1] / self.field[1])
        if wider.patch_count < 2 * sharper.patch_count:
            return Query(pixels, [sharper], [resize_image(pixels, sharper.size)])
        return Query(pixels, [sharper, wider], [tiling.crop_central_tile(pixels) for tiling in (sharper, wider)])

    def stream_predictions(self, queries: Iterable[Query]) -> Iterator[Prediction]:
        """Yield the prediction for each result of ``load_query``, in order.

        A batch is queued on the device before the previous one is awaited, so the device does not wait for the host.
        """
        batch_size = self._choose_batch_size()
        downloads = []
        for batch in group_by_cost(queries, self._estimate_tile_count, batch_size):
            downloads.append(start_download(self._compute_summaries(batch, batch_size)))
            if len(downloads) > 1 or batch_size == 1:
                yield from map(self._create_prediction, chain.from_iterable(downloads.pop(0)()))
        for wait_for_arrays in downloads:
            yield from map(self._create_prediction, chain.from_iterable(wait_for_arrays()))

    def _create_prediction(self, summary: np.ndarray) -> Prediction:
        if summary.ndim == 2:
            return Prediction(self.choose(summary), summary)
        return Prediction(self.values[summary[2].astype(np.uint8)], summary[:2])

    def _state(self) -> State:
        tensors = vars(self.probe) | vars(self.refiner) | {"landmarks": self.landmarks}
        values = {"values": self.values.tolist(), "dtype": self.values.dtype.name}
        return tensors, values | {"zoom": self.zoom, "field": self.field}

    def _choose_batch_size(self) -> int:
        """Return the number of tiles per pass. The refiner's float32 planes dominate the memory."""
        plane_count = 100 + 20 * len(self.values)
        return choose_batch_size(self.device, 4 * plane_count * self.encoder.backbone.size**2, _MAX_BATCH_SIZE)

    def _estimate_tile_count(self, query: Query) -> int:
        """Count the output too, of which eight tiles' area needs less memory than one tile's pass."""
        output_area = query.pixels.shape[0] * query.pixels.shape[1] // self.encoder.backbone.size**2
        return max(query.tilings[-1].tile_count, output_area // 8)

    @torch.no_grad()
    @quick_products()
    def _compute_probabilities(self, queries: Sequence[Query], batch_size: int) -> list[Tensor]:
        """Return (images[, classes + 1], height, width) on the device, for each run of queries of equal size."""
        tilings = self._select_tilings(queries, batch_size)
        indices_by_grid = defaultdict(list)
        for index, tiling in enumerate(tilings):
            indices_by_grid[tiling.grid].append(index)
        logits: dict[int, Tensor] = {}
        for indices in indices_by_grid.values():
            tiling = tilings[indices[0]]
            canvases = _get_canvases([queries[index] for index in indices], tiling)
            stitched = tiling.stitch(self._compute_tile_logits(canvases, tiling, batch_size), pixels=True)
            logits.update(zip(indices, stitched.unbind(1), strict=True))
        runs = groupby(range(len(queries)), lambda index: (queries[index].pixels.shape[:2], tilings[index].grid))
        return [_convert_to_probabilities([logits[index] for index in run], size) for (size, _), run in runs]

    def _compute_summaries(self, queries: Sequence[Query], batch_size: int) -> list[Tensor]:
        """Return the result of ``_compute_probabilities``, with several classes reduced by ``_summarise_classes``."""
        if len(self.values) == 2:
            return self._compute_probabilities(queries, batch_size)
        pixel_count = max(max(query.pixels[..., 0].size, math.prod(query.tilings[-1].size)) for query in queries)
        if len(self.values) * pixel_count <= _MAX_SCORE_COUNT:
            return list(map(_summarise_classes, self._compute_probabilities(queries, batch_size)))
        return [self._summarise_in_strips(query, batch_size) for query in queries]

    @torch.no_grad()
    @quick_products()
    def _summarise_in_strips(self, query: Query, batch_size: int) -> Tensor:
        """Return (1, 3, height, width). Only one row of tiles has a score for every class at a time."""
        (tiling,) = self._select_tilings([query], batch_size)
        tiles = self._compute_tile_logits(_get_canvases([query], tiling), tiling, batch_size)
        strips = (strip[:, 0] for strip in tiling.stitch_strips(tiles, pixels=True))
        height, width, _ = query.pixels.shape
        summary = torch.empty(1, 3, height, width, device=self.device)
        start = 0
        for logits in resize_strips(strips, tiling.size[0], (height, width), _MAX_SCORE_COUNT // 4):
            stop = start + logits.shape[1]
            summary[:, :, start:stop] = _summarise_classes(_normalise_logits(logits[None]))
            start = stop
        return summary

    def _select_tilings(self, queries: Sequence[Query], batch_size: int) -> list[Tiling]:
        """Of two candidates, select the one whose central tile is more similar to the supports' patches."""
        tiles = [tile for query in queries if len(query.tilings) > 1 for tile in query.resized]
        if not tiles:
            return [query.tilings[0] for query in queries]
        features = (self.encoder.encode_batch(chunk) for chunk in batched(tiles, batch_size))
        similarities = torch.cat([inner_products(chunk, self.landmarks).amax(2).mean(1) for chunk in features])
        selected = iter(similarities.view(-1, 2).argmax(1).tolist())
        return [query.tilings[next(selected) if len(query.tilings) > 1 else 0] for query in queries]

    def _compute_tile_logits(self, canvases: Sequence[np.ndarray], tiling: Tiling, batch_size: int) -> Iterator[Tensor]:
        """Yield (classes, images, size, size) for each window. A pass takes the same few windows of every canvas."""
        image_count = len(canvases)
        window_count = max(batch_size // image_count, 1)
        pixel_windows = list(batched(tiling.windows(pixels=True), window_count))
        patch_windows = list(batched(tiling.windows(pixels=False), window_count))
        tiles = [[canvas[window] for window in windows for canvas in canvases] for windows in pixel_windows]
        uploaded = [upload_images(chunk, self.device) for chunk in tiles]

        def compute_coarse_scores() -> Iterator[Tensor]:
            for chunk, pixels in zip(tiles, uploaded, strict=True):
                chunk_scores = self.probe.scores(self.encoder.encode_batch(chunk, pixels).flatten(0, 1))
                yield from chunk_scores.unflatten(1, (-1, tiling.cells, tiling.cells)).split(image_count, dim=1)

        def refine_scores(scores: Tensor) -> Iterator[Tensor]:
            for windows, pixels in zip(patch_windows, uploaded, strict=True):
                chunk_scores = torch.cat([scores[..., *window] for window in windows], dim=1)
                yield from self.refiner(pixels, chunk_scores).split(image_count, dim=1)

        scores = self.probe.rescale(tiling.stitch(compute_coarse_scores(), pixels=False))
        return refine_scores(scores)


def _get_canvases(queries: Sequence[Query], tiling: Tiling) -> list[np.ndarray]:
    """Return each query at the size of its selected tiling. Only those that had two candidates need resizing."""

    def get_canvas(query: Query) -> np.ndarray:
        return query.resized[0] if len(query.tilings) == 1 else resize_image(query.pixels, tiling.size)

    resize_count = sum(len(query.tilings) > 1 for query in queries)
    return list(map_in_threads(get_canvas, queries, lambda canvas: canvas.nbytes, enabled=resize_count > 1))


def _convert_to_probabilities(logits: list[Tensor], size: tuple[int, ...]) -> Tensor:
    """Resize (classes, height, width) logits, each relative to the background, and normalise them."""
    resized = F.interpolate(torch.cat(logits)[None], size, mode="bilinear")[0].unflatten(0, (len(logits), -1))
    return _normalise_logits(resized)


def _normalise_logits(logits: Tensor) -> Tensor:
    """Return (images[, classes + 1], height, width) probabilities for (images, classes, height, width) logits."""
    return logits[:, 0].sigmoid_() if logits.shape[1] == 1 else F.pad(logits, (0, 0, 0, 0, 1, 0)).softmax(1)


def _summarise_classes(probabilities: Tensor) -> Tensor:
    """Return (images, 3, height, width): the background's probability, the largest other one, and the best label."""
    background = probabilities[:, 0]
    foreground, class_indices = probabilities[:, 1:].max(1)
    return torch.stack([background, foreground, (class_indices + 1).mul_(foreground > background).to(background)], 1)
