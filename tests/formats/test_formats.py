"""Each numbered folder holds files as that version of the formats wrote them. They are never written again.

The expected values are what those files gave when they were written. The bundled heads stand for segmenter checkpoints.
"""

import json
from pathlib import Path

import pytest
import torch

import fsslab
from fsslab.labelling import LabelProject

V1 = Path(__file__).parent / "1"
EXACT = {"device": "cpu", "precision": "float32"}


@pytest.fixture(scope="module")
def images(lesions):
    return [lesions.load(item, (56, 56))[0] for item in lesions.items()[:2]]


def test_episodes_and_results(lesions):
    episodes, results = (
        fsslab.data.load_episodes(V1 / "episodes.json", lesions),
        fsslab.Results.load(V1 / "results.json"),
    )
    again = fsslab.evaluate(fsslab.segmenter("copy-mask"), episodes, size=64)
    assert results.score == pytest.approx(46.627, abs=1e-3) and fsslab.compare(again, results).value == 0


@pytest.mark.parametrize(("name", "area"), [("auto", 20), ("ridge", 26)])
def test_segmenting_predictors(name, area, images):
    predictor = fsslab.load_predictor(V1 / f"{name}-segmenter.safetensors", **EXACT)
    assert predictor.predict(images[1]).sum() == pytest.approx(area, abs=2)


def test_predictor_of_an_earlier_bundled_head_is_refitted(lesions):
    predictor = fsslab.load_predictor(V1 / "hsnet-segmenter.safetensors", **EXACT)
    (support, mask), (query, _) = (lesions.load(item, (56, 56)) for item in lesions.items()[:2])
    expected = fsslab.segmenter("hsnet", image_size=96, **EXACT).fit([support], [mask == 1])
    assert torch.equal(predictor.logits(query), expected.logits(query))


def test_a_classifying_predictor(images):
    predictor = fsslab.load_predictor(V1 / "auto-classifier.safetensors", **EXACT)
    assert predictor.predict(images) == ["a", ("b", 2)]
    assert torch.allclose(predictor.logits(images).abs(), torch.tensor(3.8095), atol=0.01)


def test_a_bank_and_its_backbone(images):
    logits = fsslab.classifier("ncc", checkpoint=V1 / "bank", **EXACT).fit(images, [0, 1]).logits(images)
    assert logits[0].tolist() == pytest.approx([10, 9.1603], abs=1e-3)


def test_a_finding():
    assert fsslab.studies.Finding.load(V1 / "finding.json").verdicts["verdict"].tolist() == [
        "contradicted",
        "supported",
    ]


def test_a_projects_examples(tmp_path):
    (tmp_path / "é.jpg").touch()
    assert LabelProject(tmp_path, None, V1).examples == {tmp_path / "é.jpg": "cat"}


def test_a_newer_file_asks_for_a_newer_fsslab(tmp_path):
    (tmp_path / "new.json").write_text(json.dumps(json.loads((V1 / "results.json").read_bytes()) | {"version": 99}))
    with pytest.raises(fsslab.InputError, match="Upgrade fsslab"):
        fsslab.Results.load(tmp_path / "new.json")
