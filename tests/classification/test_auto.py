import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge
from torch import nn

import fsslab
from fsslab.classification.auto import alignment


class Channel(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index = index

    def forward(self, images):
        return F.adaptive_avg_pool2d(images[:, self.index], 4).flatten(1)


def pictures(labels, seed):
    """The red channel shows the class, and the green one is noise."""
    blocks = np.random.default_rng(seed).integers(256, size=(len(labels), 4, 4, 3), dtype=np.uint8)
    blocks[..., 0] = blocks[..., 0] // 2 + 127 * np.random.default_rng(9).integers(2, size=(4, 4, 4))[labels]
    return blocks.repeat(7, 1).repeat(7, 2)


def test_one_view_is_class_balanced_ridge_regression():
    labels, options = np.repeat([0, 1, 2], [2, 3, 7]), {"image_size": 28, "precision": "float32", "device": "cpu"}
    method = fsslab.classifier(backbone=Channel(0), **options)
    images, queries = pictures(labels, 0), pictures(labels, 1)
    x, new = (F.normalize(next(iter(method.bank.values())).embed(list(own))).numpy() for own in (images, queries))
    weights = 4 / np.bincount(labels)[labels]
    spread = np.square(x - np.average(x, 0, weights)).sum(1).mean()
    expected = Ridge(0.1 * spread).fit(x, np.eye(3)[labels] - 1 / 3, weights).predict(new)
    assert method.fit(images, labels).logits(queries).numpy() / 8 == pytest.approx(expected, abs=1e-3)


def test_a_useless_backbone_is_weighed_away():
    labels = np.repeat(np.arange(4), 5)
    images, queries = pictures(labels, 0), pictures(labels, 1)
    alone, both = (
        fsslab.classifier(backbone=bank, image_size=28).fit(images, labels).logits(queries)
        for bank in (Channel(0), [Channel(1), Channel(0)])
    )
    assert (alone - both).abs().max() < 0.02 * alone.abs().max()


def test_alignment_is_pearsons_correlation():
    x, labels = torch.rand(6, 3), torch.tensor([0, 0, 1, 1, 1, 2])
    pairs = np.triu_indices(6, 1)
    expected = np.corrcoef((x @ x.mT)[pairs], (labels[:, None] == labels)[pairs])[0, 1]
    assert alignment((x @ x.mT)[None], torch.eye(3)[labels]).item() == pytest.approx(expected, abs=1e-5)
    assert alignment((x @ x.mT)[None], torch.eye(6)).item() == 0
