"""Every method, trainer and analysis at a tiny size. A job takes a device and a number of steps, and gives numbers."""

import os
import tempfile
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from torch import nn

import fsslab
from fsslab import analysis
from fsslab.data.classification import ClassificationDataset
from fsslab.evaluation.scoring import load_episode
from fsslab.labelling import classify_files, segment_files
from fsslab.runtime import seeded
from fsslab.segmentation.checkpoint import BUNDLED
from fsslab.training import train_urt

RESNET = {"backbone": "resnet18.a1_in1k", "image_size": 64}
VIT = {"backbone": "vit_tiny_patch16_224.augreg_in21k_ft_in1k", "image_size": 48}
QUIET = {"progress": False, "precision": "float32", "validate_every": 0}
HEAD = {"init": BUNDLED / "hsnet.safetensors", "image_size": 96}
SOURCE = {"patnet": HEAD | {"batch_size": 1}, "fptrans": VIT | {"batch_size": 1}}
COLOURS = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten())
MINIATURE = {"backbone": "resnet10-32", "batch_size": 8}


@cache
def data(name):
    return fsslab.load_dataset(f"synthetic-{name}")


@cache
def checkpoint(method):
    return fsslab.train(data("lesions"), method=method, steps=1, device="cpu", **SOURCE[method], **QUIET)


def segment(name, device, steps, **options):
    images, masks = zip(*(data("lesions").load(item, (72, 88)) for item in data("lesions").items()[:3]), strict=True)
    options |= {"steps": steps} if name in ("dfn", "abcdfss", *SOURCE) else {}
    options |= {"checkpoint": checkpoint(name)} if name in SOURCE else {}
    method = fsslab.segmenter(name, device=device, precision="float32", **options)
    predictor = method.fit(images[:2], masks[:2])
    if name == "hsnet":
        predictor.predict(images[0])  # a graph is recorded the second time that its shapes occur
    return predictor.predict(images[2])


def evaluate(name, count, device, steps, **options):
    options |= {"steps": steps} if name == "dfn" else {}
    method = fsslab.segmenter(name, device=device, precision="float32", **options)
    return fsslab.evaluate(method, data("lesions").episodes(1, count), size=64).table["iou"].to_numpy()


def classify(name, device, steps, **options):
    blooms = data("blooms")
    (episode,) = blooms.episodes(shots=3, ways=3, queries=2, count=1)
    support, queries = ([blooms.image(item) for item in items] for items in (episode.support, episode.query))
    options |= {"steps": steps} if name in ("pa", "tsa", "sur") else {}
    if name == "urt":
        options = {"backbone": COLOURS, "attention": train_urt(COLOURS, [blooms], steps=1, device="cpu", **QUIET)}
    method = fsslab.classifier(name, device=device, precision="float32", **options)
    return method.fit(support, [item.label for item in episode.support]).logits(queries).cpu().numpy()


def classify_batch(device, steps, **options):
    """The logits of two TSA tasks of different sizes that are fine-tuned at once, and a batched evaluation's scores."""
    blooms = data("blooms")
    method = fsslab.classifier("tsa", device=device, precision="float32", steps=steps, tasks_per_batch=3, **options)
    (backbone,) = method.bank.values()
    episodes = [blooms.episodes(shots=shots, ways=ways, queries=2, count=1)[0] for shots, ways in [(3, 3), (2, 2)]]
    tasks = [load_episode(blooms, episode, None).task for episode in episodes]
    network, head, _ = method._fine_tune(backbone, [method._read(task.images, task.labels)[0] for task in tasks])
    (stem_output,) = network.compute_stems([task.queries for task in tasks], 64)
    logits = head(network.finish(stem_output))[:, :, :2].cpu().numpy()
    results = fsslab.evaluate(method, blooms.episodes(shots=2, ways=2, queries=2, count=3), progress=False)
    return np.concatenate([logits.ravel(), results.table["accuracy"]])


def write_queries(directory, images):
    """Write a PNG file for each image, and one unreadable file among them."""
    paths = [Path(directory) / f"{index}.png" for index in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        Image.fromarray(image).save(path)
    (Path(directory) / "2-corrupt.png").write_text("not an image")
    return paths


def segment_in_batches(device, steps):
    """Queries of several sizes, one with two candidate tilings. A CPU processes one tile at a time."""
    sizes = [(72, 88)] * 5 + [(60, 70), (130, 150), (72, 88), (72, 88)]
    images, masks = zip(*map(data("lesions").load, data("lesions").items(), sizes), strict=True)
    predictor = fsslab.segmenter(device=device, precision="float32", image_size=112).fit(images[:2], masks[:2])
    batch_size = 1 if device == "cpu" else 4
    with (
        tempfile.TemporaryDirectory() as directory,
        patch("fsslab.segmentation.auto.predictor.choose_batch_size", return_value=batch_size),
    ):
        predictions = list(predictor.predict_many(write_queries(directory, images[2:])))
        table = segment_files(predictor, directory, Path(directory) / "output")
    assert table["error"].notna().tolist() == ["corrupt" in file for file in table["file"]]
    np.testing.assert_allclose(table["area"].dropna(), [mask.mean() for mask in predictions], atol=2e-3)
    return np.concatenate([mask.ravel() for mask in predictions])


def classify_in_batches(device, steps):
    """More files than one batch holds."""
    blooms = data("blooms")
    (episode,) = blooms.episodes(shots=3, ways=3, queries=3, count=1)
    support, queries = ([blooms.image(item) for item in items] for items in (episode.support, episode.query))
    method = fsslab.classifier(device=device, precision="float32", image_size=56)
    predictor = method.fit(support, [item.label for item in episode.support])
    for member in method.bank.values():
        member.batch_size = 4
    with tempfile.TemporaryDirectory() as directory:
        logits = predictor.logits(write_queries(directory, queries)).cpu().numpy()
        table = classify_files(predictor, directory, Path(directory) / "labels.csv")
    assert table["error"].notna().tolist() == ["corrupt" in file for file in table["file"]]
    assert table["label"].dropna().tolist() == [predictor.classes[index] for index in logits.argmax(1)]
    return logits


def train(name, device, steps, **options):
    return weights(fsslab.train(data(name), steps=steps, device=device, lr=1e-4, **options, **QUIET))


def train_past_first_epoch(device, steps):
    """SAM in two micro-batches on 16 images, which the third and later steps read from the device."""
    blooms = data("blooms")
    classes = {label: list(names)[:8] for label, names in list(blooms.classes.items())[:2]}
    subset = ClassificationDataset("subset", classes, blooms.source)
    with patch("fsslab.training.batches.choose_batch_size", lambda device, item_bytes, maximum: maximum):
        return weights(fsslab.train(subset, steps=steps, device=device, lr=1e-4, micro_batch=4, **MINIATURE, **QUIET))


def urt(device, steps):
    return weights(train_urt([COLOURS, COLOURS], [data("blooms")], steps=steps, device=device, lr=1e-4, **QUIET))


def bank(fusion, device, steps):
    options = QUIET | {"base": "resnet10-32", "steps": steps, "device": device, "lr": 1e-4, "objective": "erm"}
    with tempfile.TemporaryDirectory() as folder:
        fsslab.build_bank([data("blooms"), data("glyphs")], folder, fusion=fusion, preset="smoke", **options)
        return weights(sorted(Path(folder).glob("*.safetensors"))[-1])


def weights(path):
    return np.concatenate([tensor.float().numpy().ravel() for _, tensor in sorted(load_file(path).items())])


def analyse(device, steps):
    with seeded(0):
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(144, 3)).to(device)
        x, y = torch.rand(16, 3, 8, 8).to(device), torch.randint(3, (16,)).to(device)
    given = model, lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]), [(x[:8], y[:8]), (x[8:], y[8:])]
    a, b = x[:, 0].flatten(1), x[:, :2].mean(1).flatten(1)
    values = [
        analysis.cka(a, b),
        analysis.cka(a, b, kernel="rbf", unbiased=True),
        analysis.layer_cka(model, x.split(8), ["0", "3"]).iloc[0, 1],
        analysis.domain_similarity(a, b).value,
        analysis.mmd(a, b).value,
        analysis.proxy_distance(a, b),
        analysis.hessian_trace(*given, probes=steps).value,
        analysis.top_eigenvalues(*given)[0].value,
        analysis.loss_fluctuation(*given, deviation=0.1, draws=steps).value,
        *analysis.loss_landscape(*given, points=steps + 1)["loss"],
        analysis.shift_style(x, x.flip(0), 0.5).std().item(),
        analysis.count_flops(model, x) / 1e6,
    ]
    return np.array(values)


JOBS = {
    "segmenter auto": partial(segment, "auto", image_size=112),
    "segmenter auto, batched": segment_in_batches,
    "hsnet": partial(segment, "hsnet", image_size=96),
    "dfn": partial(segment, "dfn", image_size=96),
    "patnet": partial(segment, "patnet"),
    "fptrans": partial(segment, "fptrans"),
    "abcdfss": partial(segment, "abcdfss", **RESNET),
    "panet": partial(segment, "panet", **RESNET),
    "ridge": partial(segment, "ridge", image_size=112),
    "evaluate": partial(evaluate, "panet", 12, **RESNET),
    "evaluate dfn": partial(evaluate, "dfn", 2, image_size=96),
    "classifier auto": partial(classify, "auto", image_size=56),
    "classifier auto, batched": classify_in_batches,
    **{name: partial(classify, name) for name in fsslab.classification.METHODS if name != "auto"},
    "tsa, serial": partial(classify, "tsa", form="serial-vector", chunk_size=4),
    "tsa, batched": partial(classify_batch, **RESNET),
    "tsa, batched serial": partial(classify_batch, form="serial-matrix", chunk_size=4, **RESNET),
    "tsa, transformer": partial(classify, "tsa", **VIT),
    **{f"train {sam}": partial(train, "lesions", sam=sam, batch_size=2, **RESNET) for sam in ("svn", "model")},
    "train shallow": partial(train, "lesions", adapter="shallow", sam="dfn", batch_size=1, **RESNET),
    **{f"train {name}": partial(train, "lesions", method=name, **options) for name, options in SOURCE.items()},
    **{f"train {name}": partial(train, "blooms", objective=name, **MINIATURE) for name in ("erm", "asam", "bsam")},
    "train sam, cached": train_past_first_epoch,
    "train urt": urt,
    **{f"bank {fusion}": partial(bank, fusion) for fusion in ("lora", "distill")},
    "analysis": analyse,
}


def afresh(name, steps, device):
    """With no stored training run to answer for it."""
    trains = name.startswith(("train", "bank"))
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, {"FSSLAB_CACHE": folder} if trains else {}):
        return JOBS[name](device, steps)


def impatient(steps, device):
    return [torch.ones(2, device=device).sum().item() for _ in range(steps)]


def misplaced(steps, device):
    return torch.ones(2, device=device) + torch.ones(2)
