"""Reading the class labels of a support set."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from fsslab.errors import InputError


def read_class_labels(labels: Any) -> list[Any]:
    """Return a list, array, tensor or pandas Series of labels as a list of values that compare by equality."""
    is_missing = labels.isna().tolist() if hasattr(labels, "isna") else []  # pandas counts None as missing
    values = [_unwrap_label(label) for label in (labels.tolist() if hasattr(labels, "tolist") else labels)]
    for index, label in enumerate(values):
        if not isinstance(label, Hashable):
            raise InputError(f"`labels[{index}]` is a collection, {label!r}. Pass one name or number for each image.")
        if (is_missing and is_missing[index]) or (label == label) is not True:  # NaN, NaT or pandas.NA
            raise InputError(f"`labels[{index}]` is missing (NaN or NA). Label that image, or exclude it.")
    return values


def _unwrap_label(label: Any) -> Any:
    """Return the Python value of an array or a tensor. A tensor is hashed by identity, so each would be a class."""
    if type(label) is tuple:
        return tuple(map(_unwrap_label, label))
    if not hasattr(label, "tolist"):
        return label
    return label.item() if np.prod(np.shape(label)) == 1 else label.tolist()
