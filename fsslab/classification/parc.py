"""PARC (Bolya, Mittapalli and Hoffman, 2021): how well a backbone's distances agree with a task's labels."""

import math
from typing import Any

import numpy as np
import torch


def parc(features: Any, labels: Any) -> float:
    """100 × the Spearman correlation, over pairs of samples, of 1 − Pearson(features) with "different class".

    As in FlatFSL, features are used raw. The label distance is an exact indicator: the public code takes a
    correlation of one-hot rows, whose rounding splits the ties. The score is NaN if no two labels are equal.
    """
    pairs = ~np.tri(len(features), dtype=bool)
    labels = np.asarray(labels.cpu() if torch.is_tensor(labels) else labels)
    same = (labels[:, None] == labels)[pairs]
    distances = 1 - torch.corrcoef(torch.as_tensor(features).cpu().double()).numpy()[pairs]
    values, counts = np.unique(distances, return_counts=True)
    if same.all() or not same.any() or not values[0] < values[-1]:
        return math.nan
    ranks = counts.cumsum() - (counts + len(distances)) / 2  # of each value, less the mean rank
    # The ranks of a two-valued variable are a linear function of it.
    covariance = -ranks[values.searchsorted(np.sort(distances[same]))].sum()
    return 100 * float(covariance / np.sqrt(counts @ ranks**2 * same.sum() * (1 - same.mean())))
