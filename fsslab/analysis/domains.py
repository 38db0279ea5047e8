"""How far apart two domains are, from features of unrelated images. No measure depends on their order."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fsslab.analysis.similarity import as_rows, gram, linear_cka
from fsslab.errors import InputError, require_count


class DomainSimilarity(NamedTuple):
    """``floor`` is what unrelated channels would score, and ``ceiling`` what the source scores against itself."""

    value: float
    floor: float
    ceiling: float

    @property
    def relative(self) -> float:
        """The DFN paper's relative CKA."""
        return self.value / self.ceiling


class Discrepancy(NamedTuple):
    """The unbiased estimate of MMD², which can be slightly negative, and its permutation test."""

    value: float
    p_value: float


def domain_similarity(source: Any, target: Any, *, seed: int = 0) -> DomainSimilarity:
    """Linear CKA of two (images, channels) sets, with *channels* as the paired rows.

    Pairing unrelated images instead measures nothing but the estimator's bias. The source is halved at random:
    the value is the mean of each half against the target, and the ceiling is one half against the other.
    """
    source, target = _unordered(source, target, least=4)
    random = np.random.default_rng(seed)
    halves = [half.mT for half in source[random.permutation(len(source))].chunk(2)]
    shuffled = target.mT[random.permutation(target.shape[1])]
    pairs = linear_cka(*halves, target.mT, shuffled)
    return DomainSimilarity(float(pairs[:2, 2].mean()), float(pairs[:2, 3].mean()), float(pairs[0, 1]))


def mmd(x: Any, y: Any, *, permutations: int = 1000, seed: int = 0) -> Discrepancy:
    """Maximum mean discrepancy (Gretton et al., 2012), with an RBF kernel as wide as the pooled median distance."""
    require_count("permutations", permutations)
    x, y = _unordered(x, y, least=2)
    pooled, m, n = torch.cat([x, y]), len(x), len(y)
    kernel = gram(pooled - pooled.mean(0), "rbf").fill_diagonal_(0)
    given = np.arange(m + n) < m
    shuffles = np.random.default_rng(seed).permuted(np.tile(given, (permutations, 1)), axis=1)
    in_x = torch.from_numpy(np.vstack([given, shuffles])).double()
    to_x = in_x @ kernel
    within_x, between = (to_x * in_x).sum(1), (to_x * (1 - in_x)).sum(1)
    within_y = kernel.sum() - within_x - 2 * between
    values = within_x / (m * (m - 1)) + within_y / (n * (n - 1)) - 2 * between / (m * n)
    return Discrepancy(float(values[0]), float((values >= values[0]).double().mean()))


def proxy_distance(x: Any, y: Any) -> float:
    """The proxy A-distance (Ben-David et al., 2007): 2(1 − 2ε), for the balanced error ε of telling the sets apart.

    The classifier is a logistic regression, scored by four-fold cross-validation. 0 is chance and 2 is perfect. It
    estimates a lower bound of twice the total variation.
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import StratifiedKFold, cross_val_score

    x, y = _unordered(x, y, least=4)
    pooled, sides = torch.cat([x, y]), np.arange(len(x) + len(y)) < len(x)
    rows = ((pooled - pooled.mean(0)) / pooled.std(0).clamp(min=1e-12)).numpy()
    model, folds = LogisticRegression(class_weight="balanced"), StratifiedKFold(4, shuffle=True, random_state=0)
    return float(4 * cross_val_score(model, rows, sides, cv=folds, scoring="balanced_accuracy").mean() - 2)


def _unordered(x: Any, y: Any, least: int) -> list[Tensor]:
    """Both sets with their rows sorted, so that seeded draws do not depend on the order given."""
    x, y = as_rows(x).cpu(), as_rows(y).cpu()
    if x.shape[1] != y.shape[1] or len(x) < least:
        raise InputError(
            f"The two sets have the shapes {tuple(x.shape)} and {tuple(y.shape)}. "
            f"Give features of one layer, and at least {least} images in the first."
        )
    records = (rows.flip(1).contiguous().numpy().view([("", float)] * rows.shape[1])[:, 0] for rows in (x, y))
    return [rows[own.argsort(kind="stable")] for rows, own in zip((x, y), records, strict=True)]
