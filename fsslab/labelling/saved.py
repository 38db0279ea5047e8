"""Reading what a predictor's ``save`` wrote."""

from typing import Any

from fsslab.classification import classifier
from fsslab.data.intensity import IntensityRange
from fsslab.errors import InputError
from fsslab.predictors import refit
from fsslab.segmentation import segmenter
from fsslab.storage import PathLike, load_tensors


def load_predictor(path: PathLike, **runtime: str) -> Any:
    """A saved predictor of either task. ``runtime`` may hold ``device`` and ``precision``.

    The backbone, and any checkpoint that the method was made with, must be at hand.
    """
    tensors, state = load_tensors(path, "predictor")
    if "method" not in state:
        raise InputError(f"{path} holds weights, but no predictor. Give a file from a predictor's `save`.")
    create: Any = segmenter if state["task"] == "segmentation" else classifier
    method = create(state["method"], **state["options"], **runtime)
    if "checkpoint" in state["options"] and method.origin.weights != state["weights"]:
        raise InputError(f"{state['options']['checkpoint']} has changed since {path} was saved. Restore it, or refit.")
    predictor = method.restore(tensors, state) if hasattr(method, "restore") else refit(method, tensors, state)
    predictor.origin = method.origin
    if intensity_range := state.get("intensity_range"):
        predictor.intensity_range = IntensityRange(*intensity_range)
    return predictor
