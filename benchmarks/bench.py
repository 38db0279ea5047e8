"""What every job is given, and how it is timed."""

import time
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image

import fsslab
from fsslab.data.dataset import Item

_STAND_INS = {
    "segmentation/FSS-1000": "cutouts",
    "segmentation/Deepglobe": "aerial",
    "segmentation/ISIC": "lesions",
    "segmentation/LungSegmentation": "scans",
    "segmentation/VOC2012": "objects",
    "classification/vgg_flower": "shapes",
    "classification/omniglot": "shapes",
}


class UnavailableError(Exception):
    """A side that this job lacks, or that cannot run in this mode."""


@dataclass(frozen=True)
class Bench:
    """``side`` is ``baseline``, ``baseline-bfloat16``, or fsslab's precision. With no ``data``, weights are random,
    and images are synthetic ones written to ``scratch``.
    """

    side: str
    device: str
    data: Path | None
    episodes: Path | None
    quick: bool
    scratch: Path | None = None

    @property
    def plain(self):
        return self.side.startswith("baseline")

    @property
    def runtime(self):
        """A baseline copies its weights from fsslab's float32 model."""
        return {"device": self.device, "precision": "float32" if self.plain else self.side}

    @property
    def accelerated(self):
        return self.device != "cpu"

    def autocast(self):
        """Return the context, or decorator, for a baseline's forward passes."""
        return torch.autocast(torch.device(self.device).type, torch.bfloat16, self.side == "baseline-bfloat16")

    def fewer(self, count):
        return max(count // 5, 1) if self.quick else count

    def require(self, condition):
        if not condition:
            raise UnavailableError

    def folder(self, name):
        if not self.data and not (self.scratch / name).exists():
            _write(fsslab.load_dataset(f"synthetic-{_STAND_INS[name]}"), self.scratch / name)
        return (self.data or self.scratch) / name

    def load(self, name):
        return fsslab.load_dataset(self.folder(name))

    def warm_up(self, function, *args):
        torch.backends.cudnn.allow_tf32 |= self.plain  # PyTorch's default, and so the public code's
        function(*args)

    def seconds(self, function, *args, **options):
        self.warm_up(self._wait)
        start = time.perf_counter()
        function(*args, **options)
        self._wait()
        return time.perf_counter() - start

    def _wait(self):
        if self.accelerated:
            torch.accelerator.synchronize()


def _write(data, folder):
    """Class folders, or 144 images with their masks."""
    if data.task == "segmentation":
        pairs = enumerate(map(data.load, data.items()[:144]))
        files = [one for i, (x, y) in pairs for one in [(f"images/{i}.jpg", x), (f"masks/{i}.png", 255 * y)]]
    else:
        items = (Item(label, name) for label, names in data.classes.items() for name in names)
        files = [(f"{item.label}/{i}.jpg", data.image(item)) for i, item in enumerate(items)]
    for name, values in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(values).save(folder / name)
