"""The data sets of cross-domain few-shot segmentation (Lei et al., 2022), and synthetic stand-ins."""

from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

from fsslab.data.segmentation.dataset import SegmentationDataset
from fsslab.data.segmentation.deepglobe import DeepglobeScenes, DeepglobeTiles
from fsslab.data.segmentation.fss import FSS1000
from fsslab.data.segmentation.isic import ISIC
from fsslab.data.segmentation.lung import ChestXray
from fsslab.data.segmentation.synthetic import SAMPLES
from fsslab.data.segmentation.voc import PascalVOC
from fsslab.data.segmentation.voc_export import VOCExport

__all__ = ["LAYOUTS", "SAMPLES", "SegmentationDataset", "find_loader"]

LAYOUTS: dict[str, tuple[Any, ...]] = {
    "voc": (VOCExport, PascalVOC),
    "isic": (ISIC,),
    "lung": (ChestXray,),
    "deepglobe": (DeepglobeScenes, DeepglobeTiles),
    "fss": (FSS1000,),
}
"""The dataset classes of each ``format``, in the order of detection."""


def find_loader(root: Path, format_name: str | None = None) -> Callable[..., SegmentationDataset] | None:
    """Return the first dataset class that recognises ``root``, among those of ``format_name`` if it is given."""
    layouts = LAYOUTS[format_name] if format_name else chain(*LAYOUTS.values())
    return next((layout for layout in layouts if layout.recognises(root)), None)
