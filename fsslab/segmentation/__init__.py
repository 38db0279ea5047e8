"""Few-shot segmentation methods."""

from collections.abc import Callable
from typing import Any

import torch

from fsslab.errors import call_with_options, require_choice
from fsslab.predictors import Origin
from fsslab.segmentation.abcdfss import ABCDFSS
from fsslab.segmentation.adapters import AdapterSpec
from fsslab.segmentation.auto import Auto
from fsslab.segmentation.dfn import dfn as _dfn
from fsslab.segmentation.fptrans import fptrans as _fptrans
from fsslab.segmentation.hsnet import hsnet as _hsnet
from fsslab.segmentation.method import Segmenter
from fsslab.segmentation.patnet import patnet as _patnet
from fsslab.segmentation.prototypes import PANet, Ridge
from fsslab.segmentation.trivial import AllForeground, CopyMask

__all__ = ["METHODS", "AdapterSpec", "Segmenter", "segmenter"]

METHODS: dict[str, Callable[..., Segmenter]] = {
    "auto": Auto,
    "dfn": _dfn,
    "hsnet": _hsnet,
    "fptrans": _fptrans,
    "patnet": _patnet,
    "abcdfss": ABCDFSS,
    "panet": PANet,
    "ridge": Ridge,
    "copy-mask": CopyMask,
    "all-foreground": AllForeground,
}


@torch.inference_mode(False)
def segmenter(name: str = "auto", **options: Any) -> Segmenter:
    """A method by name. ``"auto"`` is the most accurate one, and needs no source training."""
    require_choice("segmentation method", name, METHODS)
    method = call_with_options(METHODS[name], options)
    method.origin = Origin.of(method, name, options)
    return method
