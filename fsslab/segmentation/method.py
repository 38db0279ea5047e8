"""What every segmentation method does with its input."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch

from fsslab.data.images import ImageSet, Picture, describe, pictures, read_images
from fsslab.data.mask_encoding import Foreground
from fsslab.data.masks import read_label_maps
from fsslab.data.segmentation.dataset import require_same_shape
from fsslab.errors import InputError, require_count
from fsslab.predictors import Origin, Saveable
from fsslab.products import quick_products
from fsslab.storage import Record

MOST_SHOTS = 500


class Predictor(Saveable, ABC):
    @abstractmethod
    def predict(self, image: Picture) -> np.ndarray:
        """A bool mask of the image's own height and width."""


def source_record(training: Record | None) -> Record:
    """What results should say of a checkpoint's training."""
    targets = (training or {}).get("selected_on", ())
    notes = [f"The checkpoint was selected on a target domain, {target}." for target in targets]
    if (training or {}).get("predicts_only_background"):
        notes.append("The checkpoint predicted only background at the end of its training.")
    return {"trained_on": (training or {}).get("data", {}).get("name"), "notes": notes}


class Segmenter(ABC):
    """Fitting returns a predictor, and leaves the method as it was.

    Attributes:
        record: Whatever determines the method's predictions. Results carry it.
    """

    task = "segmentation"
    record: Record
    origin: Origin | None = None

    @torch.inference_mode(False)
    @quick_products()
    def fit(self, images: list[Picture], masks: list[Picture], *, foreground: Foreground = None) -> Predictor:
        """Fit to a support set, and return its predictor.

        Args:
            images: Paths, Pillow images or arrays. They share one intensity range, which the predictor keeps.
            masks: One for each image. They share one encoding.
            foreground: The object's value in the masks, or a rule; see ``fsslab.data.read_mask``.
        """
        pixels, labels = self._read(images, masks, foreground)
        predictor = self._fit(pixels, labels)
        predictor.remember(self.origin, pixels, labels)
        return predictor

    def _read(
        self, images: Sequence[Picture], masks: Sequence[Picture], foreground: Foreground = None
    ) -> tuple[ImageSet, list[np.ndarray]]:
        images, masks = list(pictures(images)), list(pictures(masks))
        if len(images) != len(masks) or not images:
            raise InputError(
                f"There are {len(images)} support images and {len(masks)} masks. "
                "Give two lists, with one mask for each image and at least one of each."
            )
        require_count("The number of support images", len(images), most=MOST_SHOTS)
        pixels = read_images(images)
        labels = self._read_masks(masks, foreground)
        for i, (image, mask) in enumerate(zip(pixels, labels, strict=True)):
            name = describe(masks[i], f"Support mask {i}")
            require_same_shape(image, mask, name)
            if not mask.any():
                raise InputError(f"{name} is empty. Paint the object in it, or leave that image out.")
        if all((mask if mask.dtype == bool else mask == 1).all() for mask in labels):
            name = describe(masks[0], "The support's mask")
            raise InputError(f"{name} covers everything, so nothing shows the background. Add a mask that does.")
        return pixels, labels

    def _read_masks(self, masks: list[Picture], foreground: Foreground) -> list[np.ndarray]:
        if foreground is None and all(_is_bool_array(mask) for mask in masks):  # skips the inference in evaluation
            return [np.array(mask) for mask in masks]
        return [labels.view(bool) for labels in read_label_maps(masks, foreground, is_binary=True)]

    @abstractmethod
    def _fit(self, images: list[np.ndarray], masks: list[np.ndarray]) -> Predictor: ...

    def __repr__(self) -> str:
        return f"<segmenter {self.record['name']}>"


def _is_bool_array(mask: Picture) -> bool:
    return isinstance(mask, np.ndarray) and mask.dtype == bool and mask.ndim == 2
