"""Episodes and evaluations, against the plain transcription."""

from functools import partial
from statistics import mean, median
from unittest.mock import Mock

import numpy as np
import timm
import torch

import fsslab
from fsslab.data import load_episodes
from fsslab.data.images import resize_image
from fsslab.storage.feature_cache import without_disk
from tests.plain.segmenters import SEGMENTERS

TARGETS = "FSS-1000", "Deepglobe", "ISIC", "LungSegmentation"
_UNTUNED = 48
"""The fixed episodes from here on shaped none of the code."""
_BRIEFLY_TRAINED = {"patnet": {}, "fptrans": {"backbone": "vit_small_patch16_224.dino"}}
"""No weights are bundled for these, and one step's cost the same to run."""


def create(bench, name, **options):
    if name in _BRIEFLY_TRAINED:
        brief = {"method": name, "steps": 1, "batch_size": 1, "validate_every": 0, "progress": False}
        brief |= bench.runtime | _BRIEFLY_TRAINED[name] | {"image_size": options.pop("image_size")}
        options["checkpoint"] = fsslab.train(fsslab.load_dataset("synthetic-objects"), **brief)
    options |= {"backbone": "resnet50.tv_in1k"} if name == "abcdfss" else {}
    ours = fsslab.segmenter(name, **bench.runtime, **options)
    if not bench.plain:
        return ours, ours
    reference = SEGMENTERS[name](ours)
    if name in ("hsnet", "dfn"):
        reference.network.forward = bench.autocast()(reference.network.forward)
    else:
        bench.require(bench.side == "baseline")
    return ours, reference


def loaded(bench, shots, count, size, targets, area=None):
    """Each episode's images, masks and query. Given an ``area``, the masks are discs that cover that share."""
    distance = np.hypot(*(np.mgrid[:size, :size] - size / 2))
    for name in targets:
        data = bench.load(f"segmentation/{name}")
        fixed = bench.episodes and shots <= 5
        drawn = load_episodes(bench.episodes, data, shots=shots) if fixed else data.episodes(shots, 72, seed=1)
        for episode in drawn[_UNTUNED : _UNTUNED + count]:
            images, masks = zip(*(data.load(item, (size, size)) for item in episode.support), strict=True)
            masks = [distance <= np.quantile(distance, area) if area else mask == 1 for mask in masks]
            yield images, masks, data.load(episode.query[0], (size, size))[0]


@without_disk()
def episode(bench, name, *, count=1, shots=1, size=400, targets=TARGETS, area=None, steps=None):
    ours, method = create(bench, name, image_size=size, **({"steps": 1} if steps else {}))

    def run(images, masks, query):
        if cache := getattr(getattr(ours, "network", ours), "cache", None):
            cache.memory.clear()
        return method.fit(images, masks).predict(query)

    timed = list(
        loaded(bench, shots, max(bench.fewer(count), 3 * bench.accelerated // len(targets)), size, targets, area)
    )
    images, masks, query = timed[0]
    for shown in [shots] * 3 if bench.accelerated else [1]:  # a GPU prepares for each new shape
        bench.warm_up(run, images[:shown], masks[:shown], query)
    ours.steps = bench.fewer(steps) if steps else 0
    # Its steps reuse nothing, so a CPU times a fifth of them.
    if bench.plain and name == "dfn" and ours.steps == 50 and not bench.accelerated:
        ours.steps = 10
        return mean(5 * bench.seconds(method.fit, *one[:2]) + bench.seconds(method.predict, one[2]) for one in timed)
    return mean(bench.seconds(run, *one) for one in timed)


def time_evaluation(bench, name, count, baseline_count, shots=1):
    """Time ``evaluate`` from the files. The baseline reuses nothing, so ``baseline_count`` episodes are scaled up.

    An accelerator first prepares its kernels on other episodes, which leave no image or feature in any cache.
    """
    directory = bench.folder("segmentation/ISIC")
    fsslab_method, method = create(bench, name)
    timed_count = baseline_count if bench.plain else count

    def evaluate(episode_count, seed):
        fsslab.evaluate(method, fsslab.load_dataset(directory).episodes(shots, episode_count, seed), progress=False)

    if bench.accelerated:
        steps = getattr(fsslab_method, "steps", 0)
        fsslab_method.steps = min(steps, 4)
        bench.warm_up(evaluate, 2 if bench.plain else 3 * fsslab_method.get_episode_batch_size(shots), 0)
        fsslab_method.steps = steps
    return bench.seconds(evaluate, timed_count, 1) * count / timed_count


@without_disk()
def auto(bench, part, *, shots=5, side=400):
    """One ``fit`` or one ``query``, on images that the method has not met.

    The method has no public code. Its baseline is a floor for any plain one: timm's backbone alone, on the same tiles.
    """
    method, times = fsslab.segmenter(**bench.runtime), []
    vit = timm.create_model(method.backbone.name, pretrained=True, img_size=method.backbone.size).to(bench.device)
    tiles = method.backbone.extract_patch_features = Mock(wraps=method.backbone.extract_patch_features)
    for images, masks, query in loaded(bench, shots, 1, 400, TARGETS[1 if shots <= 5 else 3 :]):
        work = partial(method.fit, images, masks)
        if part == "query":
            work = partial(work().predict, resize_image(query, (side, side)))
        tiles.reset_mock()
        times.append(bench.seconds(work))
        if bench.plain:
            tile_count = sum(len(call.args[0]) for call in tiles.call_args_list)
            batch = torch.randn(tile_count, 1, 3, *vit.patch_embed.img_size, device=bench.device)
            times[-1] = bench.seconds(list, map(torch.no_grad()(vit.eval()), batch))
    return median(times)


_ONE = {"targets": ["ISIC"]}
JOBS = {
    "hsnet": partial(episode, name="hsnet", count=10),
    "hsnet-200px": partial(episode, name="hsnet", count=10, size=200),
    "hsnet-800px": partial(episode, name="hsnet", size=800, **_ONE),
    "hsnet-5-shot": partial(episode, name="hsnet", shots=5, **_ONE),
    "hsnet-20-shot-200px": partial(episode, name="hsnet", shots=20, size=200, targets=TARGETS[3:]),
    "hsnet-2%-mask": partial(episode, name="hsnet", count=10, area=0.02, **_ONE),
    "hsnet-90%-mask": partial(episode, name="hsnet", count=10, area=0.9, **_ONE),
    "hsnet-600-episodes": partial(time_evaluation, name="hsnet", count=600, baseline_count=60),
    "dfn": partial(episode, name="dfn", steps=50),
    "dfn-100-episodes": partial(time_evaluation, name="dfn", count=100, baseline_count=2),
    "dfn-100-episodes-5-shot": partial(time_evaluation, name="dfn", count=100, baseline_count=1, shots=5),
    "dfn-2%-mask": partial(episode, name="dfn", steps=10, area=0.02, **_ONE),
    "dfn-90%-mask": partial(episode, name="dfn", steps=10, area=0.9, **_ONE),
    "dfn-5-shot-200px": partial(episode, name="dfn", steps=10, shots=5, size=200, **_ONE),
    "auto-fit-5-shot": partial(auto, part="fit"),
    "auto-fit-20-shot": partial(auto, part="fit", shots=20),
    "auto-query": partial(auto, part="query", shots=1),
    "auto-query-4-megapixels": partial(auto, part="query", shots=1, side=2000),
    "auto-query-40-megapixels": partial(auto, part="query", shots=1, side=6325),
    "abcdfss": partial(episode, name="abcdfss", steps=25, **_ONE),
    "patnet": partial(episode, name="patnet", steps=10, **_ONE),
    "fptrans": partial(episode, name="fptrans", count=10, **_ONE),
    "fptrans-dfn": partial(episode, name="fptrans", steps=50, **_ONE),
    "panet": partial(episode, name="panet", count=10, **_ONE),
    "ridge": partial(episode, name="ridge", count=10, size=448, **_ONE),
}
