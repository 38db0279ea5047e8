"""Saving a fitted predictor of either task. ``fsslab.load_predictor`` reads it back."""

import io
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fsslab.data.images import ImageSet, Picture, read_image
from fsslab.data.intensity import IntensityRange
from fsslab.errors import InputError
from fsslab.storage import PathLike, Record, save_tensors
from fsslab.storage.hashing import digest

State = tuple[dict[str, Tensor], Record]


@dataclass(frozen=True)
class Origin:
    """The call that made a method. ``weights`` tells whether the files that it named have changed since."""

    task: str
    method: str
    options: Record
    weights: str

    @classmethod
    def of(cls, method: Any, name: str, options: Mapping[str, Any]) -> "Origin":
        kept = {k: _absolute(v) for k, v in options.items() if v is not None and k not in ("device", "precision")}
        return cls(method.task, name, kept, digest(method.record.get("weights") or method.record.get("backbones")))


class Saveable:
    """By default a predictor's file holds its support, and loading fits it again."""

    origin: Origin | None = None
    intensity_range: IntensityRange | None = None
    support: tuple[Sequence[np.ndarray], Sequence[Any]]

    def read_query(self, image: Picture) -> np.ndarray:
        """Return an image as (height, width, 3) bytes, with the intensity range of the support set."""
        return read_image(image, self.intensity_range)

    def remember(self, origin: Origin | None, images: ImageSet, targets: Sequence[Any]) -> None:
        self.origin = origin
        self.intensity_range = images.intensity_range
        if type(self)._state is Saveable._state:
            self.support = images, targets

    def save(self, path: PathLike) -> None:
        if Path(path).suffix != ".safetensors":
            raise InputError(f"A predictor is saved as a .safetensors file, not as {path}. Change the name.")
        if self.origin is None:
            raise InputError("Only methods from `fsslab.segmenter` or `fsslab.classifier` can be saved. Use pickle.")
        tensors, state = self._state()
        state |= {"intensity_range": self.intensity_range}
        record = json.loads(json.dumps(vars(self.origin) | state, default=_plain))
        save_tensors(path, "predictor", tensors, record, half=False)

    def _state(self) -> State:
        images, targets = self.support
        masks = all(isinstance(target, np.ndarray) for target in targets)
        files = {f"picture {i}": _encoded(picture) for i, picture in enumerate([*images, *(targets if masks else ())])}
        return files, {} if masks else {"labels": targets}


def refit(method: Any, tensors: Mapping[str, Tensor], state: Record) -> Any:
    pictures = [Image.open(io.BytesIO(tensors[f"picture {i}"].numpy().tobytes())) for i in range(len(tensors))]
    if "labels" in state:
        return method.fit(pictures, as_labels(state["labels"]))
    return method.fit(pictures[: len(pictures) // 2], [np.asarray(mask) for mask in pictures[len(pictures) // 2 :]])


def as_labels(stored: list[Any]) -> list[Any]:
    """JSON turns a tuple into a list, which no label can be."""
    return [tuple(as_labels(label)) if isinstance(label, list) else label for label in stored]


def _encoded(pixels: np.ndarray) -> Tensor:
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "png", compress_level=1)
    return torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)


def _absolute(option: Any) -> Any:
    if isinstance(option, Mapping):
        return {name: _absolute(value) for name, value in option.items()}
    if isinstance(option, list | tuple):
        return list(map(_absolute, option))
    is_file = isinstance(option, os.PathLike) or (isinstance(option, str) and "." in option and Path(option).exists())
    return str(Path(option).absolute()) if is_file else option


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise InputError(
        f"A predictor's file holds names, numbers and paths, and cannot hold a {type(value).__name__}. Use pickle."
    )
