"""Against the public HSNet's outputs on real images."""

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from safetensors.torch import load_file

import fsslab
from fsslab.data import load_episodes

FOLDERS = {"fss": "FSS-1000", "deepglobe": "Deepglobe", "isic": "ISIC", "lung": "LungSegmentation"}


@pytest.fixture(scope="module")
def method(shared):
    return fsslab.segmenter("hsnet", checkpoint=shared / "reference/hsnet_head.safetensors", precision="float32")


def fixed_episodes(shared, domain, shots):
    data = fsslab.load_dataset(shared / "data/segmentation" / FOLDERS[domain])
    return load_episodes(shared / "reference/segmentation_episodes.csv", data, shots=shots)


def assert_reference_logits(method, shared, domain):
    episodes = fixed_episodes(shared, domain, 1)
    (image, mask), (query, _) = (episodes.data.load(i, (400, 400)) for i in episodes[0].support + episodes[0].query)
    logits = method.fit([image], [mask]).logits(query)[0, :, ::4, ::4].cpu().numpy()
    expected = np.load(shared / "reference/hsnet_logits.npz")[domain]
    assert np.abs(logits - expected).max() < 1e-4 * np.abs(expected).max()


@pytest.mark.parametrize("domain", FOLDERS)
def test_logits(method, shared, domain, layout):
    assert_reference_logits(method, shared, domain)


@pytest.mark.parametrize("domain", FOLDERS)
@pytest.mark.parametrize(("shots", "count"), [(1, 12), (5, 2)])
def test_episode_iou(method, shared, domain, shots, count):
    scores = pd.read_csv(shared / "reference/hsnet_scores.csv")
    scores = scores[(scores["domain"] == domain) & (scores["shots"] == shots)][:count]
    table = fsslab.evaluate(method, fixed_episodes(shared, domain, shots)[:count]).table
    np.testing.assert_allclose(table["iou"], scores["intersection"] / scores["union"], atol=0.002)


def test_the_published_checkpoint_format_loads(shared, tmp_path):
    backbone = timm.create_model("resnet50.tv_in1k", pretrained=True).state_dict()
    head = load_file(shared / "reference/hsnet_head.safetensors")
    state = {f"module.backbone.{name}": tensor for name, tensor in backbone.items()}
    state |= {"module." + name.removeprefix("module."): tensor.float() for name, tensor in head.items()}
    torch.save(state, tmp_path / "best_model.pt")
    method = fsslab.segmenter("hsnet", checkpoint=tmp_path / "best_model.pt", precision="float32")
    assert_reference_logits(method, shared, "lung")


@pytest.mark.parametrize(
    ("domain", "everything", "copied"), [("fss", 23.7, 38.6), ("deepglobe", 49.6, 30.6), ("isic", 21.6, 46.1)]
)
def test_trivial_baselines(shared, domain, everything, copied):
    episodes = fixed_episodes(shared, domain, 5)
    scores = [fsslab.evaluate(fsslab.segmenter(name), episodes).score for name in ("all-foreground", "copy-mask")]
    assert scores == pytest.approx([everything, copied], abs=0.05)
