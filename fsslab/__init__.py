"""Few-shot segmentation and classification under domain shift.

A *method* is fitted to a support set and returns a *predictor*:

    mask = fsslab.segmenter().fit(images, masks).predict(image)

Names are imported on first use, so ``import fsslab`` loads neither torch nor Jupyter.
"""

from importlib import import_module
from typing import Any

from fsslab.errors import InputError

__version__ = "0.1.0"

_HOMES = {
    "load_dataset": "data",
    "segmenter": "segmentation",
    "classifier": "classification",
    "evaluate": "evaluation",
    "compare": "evaluation",
    "audit": "evaluation",
    "Results": "evaluation",
    "load_predictor": "labelling",
    "join_ranks": "ranks",
    "train": "training",
    "build_bank": "training",
}
_PACKAGES = {"analysis", "backbones", "optim", "studies", "viz", *_HOMES.values()}

__all__ = ["InputError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"fsslab.{_HOMES[name]}"), name)
    if name in _PACKAGES:
        return import_module(f"fsslab.{name}")
    raise AttributeError(f"module 'fsslab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_PACKAGES})
