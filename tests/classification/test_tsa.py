import copy
import json
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import fsslab
from fsslab import InputError
from fsslab.backbones.embedder import Embedder
from fsslab.classification.tf32 import allow_tf32
from fsslab.classification.tsa import RATES, TSA
from fsslab.protocols import ClassificationTask
from fsslab.runtime import Runtime, seeded
from tests.plain.tsa import tsa

EXACT = {"precision": "float32", "device": "cpu"}


def test_the_public_codes_episode(shared):
    reference = json.loads((shared / "reference/tsa_episode.json").read_text())
    support, queries = ([shared / "data/classification" / name for name in reference[k]] for k in ("support", "query"))
    method = fsslab.classifier("tsa", backbone="resnet18.a1_in1k", precision="float32")
    predictor = method.fit(support, [file.parent.name for file in support])
    assert predictor.losses[:10] == pytest.approx(reference["support_loss"][:10], rel=0.01)
    np.testing.assert_allclose(predictor.logits(queries).cpu(), reference["query_logits"], atol=0.05)


def assert_matches_plain(method, task, **settings):
    images, labels, queries, _ = task
    (backbone,), predictor = method.bank.values(), method.fit(images, labels)
    numbers = torch.tensor([predictor.classes.index(label) for label in labels])
    losses, logits = tsa(
        backbone.network, backbone.batch(images), numbers, backbone.batch(queries), steps=3, **settings
    )
    assert predictor.losses == pytest.approx(losses, rel=0.01)
    torch.testing.assert_close(predictor.logits(queries), logits, atol=0.03, rtol=0)


@pytest.mark.parametrize("form", RATES)
@pytest.mark.parametrize("seen", [True, False])
def test_each_form_matches_the_plain_transcription(form, seen, task):
    method = fsslab.classifier("tsa", form=form, seen=seen, steps=3, image_size=64, **EXACT)
    assert_matches_plain(method, task, form=form, rates=(RATES[form][not seen], 0.1 if seen else 1))


@pytest.mark.parametrize("architecture", ["resnet18-84", "resnet26d", "resnext50_32x4d"])
def test_other_resnets_match(architecture, task):
    backbone = Embedder.create(architecture, 64, Runtime.choose(**EXACT), seed=0)
    with seeded(0):
        for norm in (module for module in backbone.network.modules() if isinstance(module, nn.BatchNorm2d)):
            nn.init.uniform_(norm.weight, 0.3, 0.8)
    assert_matches_plain(TSA({"random": backbone}, steps=3), task)


def test_every_processors_kernels_give_one_result(task, monkeypatch):
    logits = []
    for capability in ("AVX2", "AVX512"):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda name=capability: name)
        logits.append(fsslab.classifier("tsa", steps=3, **EXACT).fit(*task[:2]).logits(task[2]))
    assert 0 < (logits[0] - logits[1]).abs().max() < 0.01


def test_the_published_form_has_its_published_size(task):
    predictor = fsslab.classifier("tsa", steps=0).fit(*task[:2])
    layers = [module for module in predictor.embed.body.modules() if hasattr(module, "tensors")]
    assert len(layers) == 16
    assert sum(t.numel() for layer in layers for t in layer.tensors) + predictor.head.matrix.numel() == 1_482_752


@pytest.mark.parametrize("memory_gb", [3, 0.01, 1e-6])
def test_chunks_give_the_unchunked_result(memory_gb, task):
    whole, chunked = (
        fsslab.classifier("tsa", steps=3, image_size=64, **EXACT, **options).fit(*task[:2]).logits(task[2])
        for options in ({}, {"chunk_size": 4, "memory_gb": memory_gb})
    )
    torch.testing.assert_close(chunked, whole, atol=5e-3, rtol=0)


def test_bfloat16_follows_float32(task):
    exact, fast = (fsslab.classifier("tsa", steps=3, precision=p).fit(*task[:2]) for p in ("float32", "bfloat16"))
    assert fast.losses == pytest.approx(exact.losses, rel=0.1)


def test_only_a_request_gives_it_bfloat16(monkeypatch):
    monkeypatch.setattr("fsslab.runtime._has_bfloat16", lambda device: True)
    methods = fsslab.classifier("tsa"), fsslab.classifier("tsa", precision="bfloat16"), fsslab.classifier("pa")
    assert [method.record["precision"] for method in methods] == ["float32", "bfloat16", "bfloat16"]


def small_cnn():
    with seeded(0):
        convs = nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()
    return nn.Sequential(*convs, nn.AdaptiveAvgPool2d(2))


@pytest.mark.parametrize("backbone", ["vit_small_patch16_224.dino", small_cnn()], ids=["vit", "cnn"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_adapters_attach_to_other_networks(backbone, precision, task):
    options = {"backbone": backbone, "image_size": 64, "precision": precision}
    before = copy.deepcopy(backbone)
    untouched, plain = (
        fsslab.classifier(n, **options, **o).fit(*task[:2]) for n, o in (("tsa", {"steps": 0}), ("ncc", {}))
    )
    torch.testing.assert_close(untouched.logits(task[2]), plain.logits(task[2]), atol=0.2, rtol=0)
    adapted = fsslab.classifier("tsa", steps=4, **options).fit(*task[:2])
    assert adapted.losses[-1] < adapted.losses[0] and adapted.details["steps"] == 4
    assert not torch.allclose(adapted.embed(task[2]), untouched.embed(task[2]), atol=1e-4)
    assert repr(backbone) == repr(before)


def test_a_vit_takes_only_residual_matrices():
    with pytest.raises(InputError, match="residual-matrix"):
        fsslab.classifier("tsa", backbone="vit_small_patch16_224.dino", form="serial-vector")


def create_random_backbone(architecture, seed=0):
    backbone = Embedder.create(
        architecture, 64 if architecture.startswith("resnext") else 32, Runtime.choose(**EXACT), seed
    )
    with seeded(0):
        for norm in (module for module in backbone.network.modules() if isinstance(module, nn.BatchNorm2d)):
            nn.init.uniform_(norm.weight, 0.3, 0.8)
    return backbone


@pytest.fixture
def float64(monkeypatch):
    """Compute in float64, since fine-tuning amplifies float32 rounding enough to hide a small error."""
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
    torch.set_default_dtype(torch.float64)
    yield Runtime(torch.device("cpu"), torch.float64)
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def uneven_tasks(task):
    """Tasks of 3, 2 and 3 ways, with 9, 4 and 6 supports and 9, 2 and 5 queries."""
    images, labels, queries, query_labels = task
    two_way = [index for index, label in enumerate(labels) if label != labels[0]][1:5]
    return [
        ClassificationTask(images, labels, queries),
        ClassificationTask([images[i] for i in two_way], [labels[i] for i in two_way], queries[:2]),
        ClassificationTask(queries[7:1:-1], query_labels[7:1:-1], images[:5]),
    ]


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        *(("resnet10-32", {"form": form}) for form in RATES),
        ("resnet10-32", {"chunk_size": 4, "memory_gb": 1e-6, "start": "random"}),
        ("resnext50_32x4d", {"steps": 2}),
        ("vit_tiny_patch16_224", {"lr": 0.01}),
    ],
)
def test_batched_fine_tuning_equals_one_task_at_a_time(architecture, options, uneven_tasks, float64):
    backbone = create_random_backbone(architecture)
    backbone.runtime = float64
    method = TSA({"random": backbone}, **{"steps": 3} | options)
    supports = [method._read(task.images, task.labels)[0] for task in uneven_tasks]
    network, head, losses = method._fine_tune(backbone, supports)
    (stem_output,) = network.compute_stems([task.queries for task in uneven_tasks], 64)
    logits = head(network.finish(stem_output))
    for index, task in enumerate(uneven_tasks):
        predictor = method.fit(task.images, task.labels)
        expected = predictor.logits(task.queries)
        assert predictor.losses[-1] != predictor.losses[0]
        assert losses[:, index].tolist() == pytest.approx(predictor.losses, abs=1e-8)
        torch.testing.assert_close(logits[index, : len(expected), : expected.shape[1]], expected, atol=1e-8, rtol=0)


@pytest.mark.parametrize("steps", [0, 2])
def test_predict_batch_returns_labels_and_details_of_fit(steps, uneven_tasks):
    method = TSA({name: create_random_backbone("resnet10-32", seed) for seed, name in enumerate("abc")}, steps=steps)
    for task, prediction in zip(uneven_tasks, method.predict_batch(uneven_tasks), strict=True):
        predictor = method.fit(task.images, task.labels)
        assert prediction == (predictor.predict(task.queries), predictor.details)


def test_evaluation_batches_tasks_without_changing_results(monkeypatch):
    episodes = fsslab.load_dataset("synthetic-blooms").episodes(shots=2, ways=3, queries=3, count=5)
    bank = {"random": create_random_backbone("resnet10-32")}
    expected = fsslab.evaluate(TSA(bank, steps=2), episodes).table
    monkeypatch.setattr(TSA, "fit", Mock(side_effect=AssertionError))
    pd.testing.assert_frame_equal(fsslab.evaluate(TSA(bank, steps=2, tasks_per_batch=3), episodes).table, expected)


def test_subclass_that_overrides_adapt_is_not_batched():
    class Subclass(TSA):
        def _adapt(self, backbone, support): ...

    bank = {"random": create_random_backbone("resnet10-32")}
    assert [cls(bank, tasks_per_batch=3).get_episode_batch_size(5) for cls in (TSA, Subclass)] == [3, 1]


def test_memory_estimate_grows_with_support_count_up_to_memory_limit():
    backbone = create_random_backbone("resnet10-32")
    method = TSA({"random": backbone}, chunk_size=4, memory_gb=0.01)
    estimates = [method._estimate_task_bytes(backbone, count) for count in (2, 4, 5000, 10_000)]
    assert 0 < estimates[0] < estimates[1] < estimates[2] == estimates[3]


def test_tf32_settings_are_restored_after_an_error(monkeypatch):
    def get_settings():
        matmul = torch.backends.cuda.matmul
        return torch.backends.cudnn.allow_tf32, matmul.allow_tf32, matmul.fp32_precision

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    expected = get_settings()
    with pytest.raises(KeyError), allow_tf32(True):
        assert get_settings() == (True, True, "tf32")
        raise KeyError
    assert get_settings() == expected
