import pickle

import numpy as np
import pytest
import torch
from scipy.spatial.distance import pdist
from scipy.stats import spearmanr
from torch import nn

import fsslab
from fsslab import InputError
from fsslab.classification import METHODS
from fsslab.classification.cnaps import Mahalanobis, Transduction
from fsslab.classification.parc import parc
from fsslab.classification.urt import Attention
from fsslab.runtime import seeded
from fsslab.training import train_urt
from tests.plain import heads

RANDOM = np.random.default_rng(0)
LABELS = np.repeat(np.arange(4), [1, 2, 4, 5])
FEATURES = RANDOM.normal(size=(12, 7)) + RANDOM.normal(size=(4, 7))[LABELS]
BLIND = nn.Sequential(nn.AdaptiveMaxPool2d((1, 2)), nn.Flatten())
"""A backbone that sees next to nothing."""


@pytest.mark.parametrize("name", [name for name in METHODS if name != "urt"])
def test_the_contract(name, task, tmp_path):
    images, labels, queries, answers = task
    method = fsslab.classifier(name, **{"tsa": {"steps": 2}, "auto": {"image_size": 56}}.get(name, {}))
    predictor = method.fit(images, labels)
    predicted = predictor.predict(queries)
    assert np.mean(np.array(predicted) == answers) > 0.6
    method.fit(queries, answers[::-1])
    assert torch.equal(method.fit(images, labels).logits(queries), predictor.logits(queries))
    assert pickle.loads(pickle.dumps(predictor)).predict(queries) == predicted
    predictor.save(tmp_path / "predictor.safetensors")
    assert torch.allclose(
        fsslab.load_predictor(tmp_path / "predictor.safetensors").logits(queries), predictor.logits(queries)
    )
    with torch.inference_mode():
        assert pickle.loads(pickle.dumps(method)).fit(images, labels).predict(queries) == predicted


def test_labels_come_back_as_given(task):
    method = fsslab.classifier("ncc")
    assert method.fit(task[0][:3], [("a", 1), None, 7]).predict(task[0][:3]) == [("a", 1), None, 7]
    assert method.fit(np.stack(task[0][:2]), torch.tensor([9, 4])).predict(task[0][1]) == [4]


def test_bad_input(task):
    method = fsslab.classifier("ncc")
    for labels, message in [
        (["a"], "2 support images and 1 labels"),
        (["a", "a"], "at least two"),
        ([1, np.nan], "NaN"),
    ]:
        with pytest.raises(InputError, match=message):
            method.fit(task[0][:2], labels)
    for options, message in [
        ({"steps": 3}, "Unknown option 'steps'"),
        ({"backbone": "resnet19"}, "Unknown backbone"),
        ({"backbone": "resnet18-84"}, "no stock weights"),
        ({"backbone": "weights/absent.pth"}, "no checkpoint"),
    ]:
        with pytest.raises(InputError, match=message):
            fsslab.classifier("ncc", **options)
    with pytest.warns(match="stem"):
        fsslab.classifier("ncc", image_size=32)


def test_evaluation_shows_a_method_nothing_but_pixels():
    class ByPosition:
        def fit(self, images, labels):
            self.labels = list(dict.fromkeys(labels))
            return self

        def predict(self, images):
            assert all(type(image) is np.ndarray for image in images)
            return np.repeat(self.labels, len(images) // len(self.labels))

    assert 15 < fsslab.evaluate(ByPosition(), fsslab.load_dataset("digits").episodes(1, 30)).score < 25


@pytest.mark.parametrize("name", heads.HEADS)
def test_each_head_matches_its_equations_on_the_unfolded_network(name, task):
    options = (
        {"backbone": [nn.Sequential(nn.AdaptiveAvgPool2d((1, 2)), nn.Flatten()), BLIND]}
        if name in ("sur", "urt")
        else {}
    )
    if name == "urt":
        options["attention"] = train_urt(
            options["backbone"], [fsslab.load_dataset("synthetic-blooms")], steps=3, progress=False
        )
    method = fsslab.classifier(name, precision="float32", device="cpu", **options)
    predictor = method.fit(task[0][1:], task[1][1:])
    numbers = torch.tensor([predictor.classes.index(label) for label in task[1][1:]])
    wanted = heads.logits(method, task[0][1:], numbers, task[2])
    torch.testing.assert_close(predictor.logits(task[2]), wanted, atol=1e-4 * wanted.abs().max(), rtol=0)


def test_parc_agrees_with_scipy():
    expected = spearmanr(pdist(FEATURES, "correlation"), pdist(LABELS[:, None]) > 0).statistic
    assert parc(FEATURES, LABELS) == pytest.approx(100 * expected)
    assert np.isnan(parc(FEATURES, np.arange(12)))


def test_selection_takes_the_best_parc_or_with_one_shot_the_first(task):
    method = fsslab.classifier("ncc", backbone={"blind": BLIND, "resnet": "resnet18.a1_in1k"})
    assert method.fit(*task[:2]).details["backbone"] == "resnet"
    assert method.fit(task[0][:3], "abc").details["backbone"] == "blind"


def test_sur_names_the_backbone_that_it_weighs_most(task):
    method = fsslab.classifier("sur", backbone={"blind": BLIND, "resnet": "resnet18.a1_in1k"})
    predictor = method.fit(*task[:2])
    assert predictor.details["backbone"] == list(method.bank)[predictor.embed.weights.argmax()]


def test_urt_attention_matches_its_equations():
    with seeded(0):
        attention = Attention(fsslab.classifier("sur", backbone=[BLIND] * 3, device="cpu").bank)
        nn.init.normal_(attention.key.weight)
        embeddings = torch.randn(12, 3, 6)
    expected = heads.urt_weights(attention, embeddings, torch.tensor(LABELS))
    torch.testing.assert_close(attention(embeddings, torch.eye(4)[LABELS]), expected)


def test_the_cnaps_heads_match_their_equations_with_uneven_shots():
    x, y, q = map(torch.tensor, (FEATURES, np.eye(4)[LABELS], FEATURES[::2] + RANDOM.normal(size=(6, 7))))
    plain = x[:, None], y.argmax(1), q[:, None]
    np.testing.assert_allclose(Mahalanobis.of(x, y, unbiased=True)(q), heads.simple_cnaps(*plain))
    np.testing.assert_allclose(Transduction(x, y)(q), heads.transductive_cnaps(*plain))
