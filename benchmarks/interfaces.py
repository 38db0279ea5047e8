"""What a person waits for: commands, reports, widgets, and large folders. These have no baseline."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import median

from PIL import Image

import fsslab
from fsslab.labelling import leave_one_out
from fsslab.runtime import Runtime
from fsslab.storage.cache_entries import get_cache_directory


def command(bench, *words, repeats=1, stored=False):
    """The whole process. ``stored`` runs it once beforehand."""
    bench.require(not bench.plain and bench.data)
    places = {"isic": bench.data / "segmentation/ISIC", "work": get_cache_directory()}
    line = [sys.executable, *(word.format(precision=bench.side, **places) for word in words)]
    run = partial(subprocess.run, line, check=True, capture_output=True)
    if stored:
        run()
    return median(bench.seconds(run) for _ in range(repeats))


def segment(bench):
    folder = _own_folder(bench, 5)
    support = "--image", str(folder / "images/0.jpg"), "--mask", str(folder / "masks/0.png")
    return command(bench, *_FSSLAB, "segment", str(folder / "images"), *support, *_OUT, *_EXACT)


def classify(bench):
    """25 examples, and 25 queries."""
    data = bench.load("classification/vgg_flower")
    (episode,) = data.episodes(5, 1, ways=5, queries=5)
    for i, item in enumerate(episode.support + episode.query):
        folder = get_cache_directory() / (f"examples/{item.label}" if item in episode.support else "queries")
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(data.image(item)).save(folder / f"{i}.jpg")
    return command(bench, *_FSSLAB, "classify", "{work}/examples", "{work}/queries", "--out", "{work}/a.csv", *_EXACT)


def widget(bench):
    """A menu of a new widget is set to a choice whose answer is stored."""
    bench.require(bench.side == "float32" and bench.data)
    from fsslab.viz.workbook import Workbook

    os.environ["FSSLAB_DATA"] = str(bench.data)
    study = fsslab.studies.SegmentationStudy(count=3, progress=False)
    study.settings["bundled"] = {"steps": 1, "image_size": 64}
    for _ in range(2):
        explorer = Workbook(study).explore("conventions")
        seconds = bench.seconds(setattr, explorer.datasets, "value", study.domains[:3])
    return seconds


def own_folder(bench, images):
    """Pairing and reading the masks, and scoring a trivial method on as many episodes as there are images."""
    bench.require(bench.side == "float32")
    folder, method = _own_folder(bench, images, 200), fsslab.segmenter("copy-mask")
    return bench.seconds(lambda: fsslab.evaluate(method, fsslab.load_dataset(folder).episodes(1, images), size=200))


def own_examples(bench, feature):
    """The default segmenter on five ISIC examples."""
    bench.require(not bench.plain)
    data, method = bench.load("segmentation/ISIC"), fsslab.segmenter(**bench.runtime)
    images, masks = zip(*(data.load(item, (400, 400)) for item in data.items()[:5]), strict=True)
    if feature == "leave-one-out":
        return bench.seconds(leave_one_out, method, images, masks)
    method.fit(images, masks).save(file := get_cache_directory() / "predictor.safetensors")
    return bench.seconds(lambda: fsslab.load_predictor(file, **bench.runtime).predict(images[0][::-1]))


def audit(bench):
    bench.require(not bench.plain)
    episodes = bench.load("classification/vgg_flower").episodes(5, 6, ways=5)
    return bench.seconds(fsslab.audit, fsslab.classifier("ncc", **bench.runtime), episodes, progress=False)


def report(bench, name, stored=False):
    """At the ``smoke`` preset and the default precision."""
    bench.require(bench.side == Runtime.choose().record["precision"])
    return command(bench, *_FSSLAB, "report", name, *_OUT, "--set", "preset=smoke", stored=stored)


def _own_folder(bench, count, side=400) -> Path:
    bench.require(not bench.plain)
    data, folder = bench.load("segmentation/ISIC"), get_cache_directory() / "own"
    items = data.items()[:20]
    for i in range(count):
        image, mask = data.load(items[i % len(items)], (side, side))
        for name, values in {f"images/{i}.jpg": image, f"masks/{i}.png": 255 * mask}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(folder / name)
    return folder


_NOTEBOOKS = sorted(path.stem for path in (Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
_FSSLAB, _OUT, _EXACT = ("-m", "fsslab"), ("--out", "{work}/out"), ("--precision", "{precision}")
_EVALUATE = *_FSSLAB, "evaluate", "{isic}", "--method", "hsnet", "--count", "4", *_EXACT
_TRAIN = *_FSSLAB, "train", "{isic}", "--out", "{work}/a.safetensors", "--steps", "1", "--batch-size", "2", *_EXACT
JOBS = {
    "import": lambda bench: command(bench, "-c", "import fsslab", repeats=5),
    "command-help": lambda bench: command(bench, *_FSSLAB, "--help", repeats=5),
    "command-segment": segment,
    "command-classify": classify,
    "command-evaluate": lambda bench: command(bench, *_EVALUATE),
    "command-train": lambda bench: command(bench, *_TRAIN, "--set", "validate_every=0"),
    **{f"report-{name[:2]}": partial(report, name=name) for name in _NOTEBOOKS},
    "report-stored": partial(report, name="01_segmentation_benchmark", stored=True),
    "widget-stored": widget,
    "leave-one-out": partial(own_examples, feature="leave-one-out"),
    "saved-predictor": partial(own_examples, feature="saved"),
    "audit": audit,
    "folder-200-images": partial(own_folder, images=200),
    "folder-2000-images": partial(own_folder, images=2000),
}
