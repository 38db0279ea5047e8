"""The ``auto`` methods over many image files.

These methods have no public code. Their baseline is a lower bound for any reference implementation: reading the same
files, and timm's backbone alone on the same tiles. Fitting is not timed.
"""

from concurrent.futures import ThreadPoolExecutor
from itertools import batched

import numpy as np
import timm
import torch
from PIL import Image

import fsslab
from fsslab.backbones.patches import DINOV2
from fsslab.backbones.pretrained import normalise, statistics
from fsslab.classification.auto import DINOV2_SIZE
from fsslab.data.images import resize_image
from fsslab.runtime import Runtime
from fsslab.storage.feature_cache import without_disk

IMAGE_SIZE = 400, 400
TILE_SIZE = 448


def write_queries(bench, images, count):
    """Write ``count`` JPEG files. Each is a different cyclic shift of one of ``images``, so that no cache has it."""
    directory = bench.scratch / f"auto-queries-{bench.side}"
    directory.mkdir(exist_ok=True)

    def write_query(index):
        shift, image_index = divmod(index, len(images))
        path = directory / f"{index}.jpg"
        Image.fromarray(np.roll(images[image_index], shift + 1, axis=1)).save(path, quality=90)
        return path

    with ThreadPoolExecutor(8) as executor:
        return list(executor.map(write_query, range(count)))


def time_files(bench, process_files, images, count, warm_up_count):
    """Return the seconds for ``count`` files. A CPU times 2% of them; a GPU's baseline, which caches none, 32%."""
    timed_count = bench.fewer(count // 50) if not bench.accelerated else count * 32 // 100 if bench.plain else count
    warm_up_count = warm_up_count if bench.accelerated else 1
    files = write_queries(bench, images, warm_up_count + timed_count)
    bench.warm_up(process_files, files[:warm_up_count])
    return bench.seconds(process_files, files[warm_up_count:]) * count / timed_count


def create_baseline(bench, tile_size, batch_size):
    """Return a function that reads files and runs the backbone, with no synchronisation other than its uploads."""
    runtime = Runtime.choose(**bench.runtime)  # the same allocator settings as fsslab's side
    network = timm.create_model(DINOV2, pretrained=True, img_size=tile_size).eval().to(runtime.device)

    def read_tile(path):
        with Image.open(path) as image:
            return np.asarray(image.convert("RGB").resize((tile_size, tile_size), Image.Resampling.BILINEAR))

    @torch.no_grad()
    def process_files(files):
        with bench.autocast():  # around the loop, so that the weights are cast once
            for paths in batched(files, batch_size):
                pixels = torch.from_numpy(np.stack([read_tile(path) for path in paths])).to(bench.device)
                network(normalise(pixels, *statistics(network)).contiguous())

    return process_files


def load_benchmark_dataset(bench, name, synthetic_name):
    return bench.load(name) if bench.data else fsslab.load_dataset(synthetic_name)


@without_disk()
def time_segmenter(bench, count=1000):
    """One shot, and one tile per query. As in ``auto-query``, the baseline processes one tile at a time."""
    data = load_benchmark_dataset(bench, "segmentation/ISIC", "synthetic-lesions")
    images, masks = zip(*(data.load(item, IMAGE_SIZE) for item in data.items()[:8]), strict=True)
    if bench.plain:
        return time_files(bench, create_baseline(bench, TILE_SIZE, 1), images, count, 8)
    predictor = fsslab.segmenter(image_size=TILE_SIZE, **bench.runtime).fit(images[:1], [masks[0] == 1])

    def process_files(files):
        return [np.count_nonzero(mask) for mask in predictor.predict_many(files)]

    return time_files(bench, process_files, images, count, 96 + count % 32)  # the last batch has its own shape


def time_classifier(bench, count=1000):
    """5-way 5-shot. As in ``auto-task``, the baseline processes 64 images at a time."""
    data = load_benchmark_dataset(bench, "classification/vgg_flower", "synthetic-blooms")
    (episode,) = data.episodes(5, 1, ways=5)
    images = [resize_image(data.image(item), IMAGE_SIZE) for item in episode.support]
    if bench.plain:
        return time_files(bench, create_baseline(bench, DINOV2_SIZE, 64), images, count, 64)
    predictor = fsslab.classifier(**bench.runtime).fit(images, [item.label for item in episode.support])
    return time_files(bench, predictor.predict, images, count, 256 + count % 128)  # the last batch has its own shape


JOBS = {"auto-segment-1000-images": time_segmenter, "auto-classify-1000-images": time_classifier}
