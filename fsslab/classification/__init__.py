"""Few-shot classification methods."""

from typing import Any

import torch

from fsslab.backbones.bank import load_bank
from fsslab.backbones.patches import DINOV2
from fsslab.classification.auto import DINOV2_SIZE, Auto
from fsslab.classification.cnaps import SimpleCnapsHead, TransductiveCnapsHead
from fsslab.classification.method import Classifier
from fsslab.classification.ncc import NearestCentroid
from fsslab.classification.pa import Alignment
from fsslab.classification.sur import SUR
from fsslab.classification.tf32 import allow_tf32
from fsslab.classification.tsa import TSA
from fsslab.classification.urt import URT
from fsslab.data.images import Size
from fsslab.errors import call_with_options, require_choice
from fsslab.predictors import Origin
from fsslab.runtime import Runtime, uses_batched_paths

__all__ = ["METHODS", "Classifier", "classifier"]

METHODS: dict[str, type[Classifier]] = {
    method.name: method
    for method in (Auto, NearestCentroid, Alignment, TSA, SUR, URT, SimpleCnapsHead, TransductiveCnapsHead)
}


@torch.inference_mode(False)
def classifier(
    name: str = "auto",
    *,
    backbone: Any = None,
    checkpoint: Any = None,
    image_size: int | Size | None = None,
    device: str | None = None,
    precision: str = "auto",
    **options: Any,
) -> Classifier:
    """A method by name. ``"auto"`` is the most accurate one, and needs no training.

    Args:
        backbone: A timm name or a module; or a list of them, as a bank. By default DINOv2-S for ``auto``, and
            otherwise ``resnet18.a1_in1k``.
        checkpoint: A trained backbone, a list of them, or a bank's folder.
        options: The method's own, such as ``steps=``.
    """
    require_choice("classification method", name, METHODS)
    if name == "auto" and checkpoint is None and backbone in (None, DINOV2):
        backbone, image_size = DINOV2, DINOV2_SIZE if image_size is None else image_size
    uses_tf32 = precision == "auto" and METHODS[name].supports_tf32 and uses_batched_paths(torch.device("cuda"))
    precision = METHODS[name].default_precision if precision == "auto" else precision
    with allow_tf32(uses_tf32):  # restores the setting that a float32 runtime changes
        runtime = Runtime.choose(device, precision)
    bank = load_bank(backbone, checkpoint, image_size, runtime)
    method = call_with_options(METHODS[name], ({"tf32": True} if uses_tf32 else {}) | options, bank)
    sources = {"backbone": backbone, "checkpoint": checkpoint, "image_size": image_size}
    method.origin = Origin.of(method, name, sources | options)
    return method
