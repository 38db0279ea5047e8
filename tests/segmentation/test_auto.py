import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

import fsslab
from fsslab.segmentation.auto.probe import Probe, otsu
from fsslab.segmentation.auto.tiles import Tiling, detail_zoom

RED, BLUE = (220, 40, 40), (40, 60, 220)


@pytest.fixture(scope="module")
def auto():
    return fsslab.segmenter(image_size=112)


def scene(seed, size=(112, 112), count=1):
    """Red discs (class 1) and blue ones (class 2) on grey noise."""
    random, (rows, columns) = np.random.default_rng(seed), np.indices(size)
    image, labels = random.integers(110, 150, (*size, 3), dtype=np.uint8), np.zeros(size, np.uint8)
    for number in [1, 2] * count:
        y, x = random.uniform(18, size[0] - 18), random.uniform(18, size[1] / 2 - 18) + (number - 1) * size[1] / 2
        inside = np.hypot(rows - y, columns - x) < 17
        image[inside], labels[inside] = (RED, BLUE)[number - 1], number
    return image, labels


def iou(a, b):
    return (a & b).sum() / (a | b).sum()


@pytest.mark.parametrize("values", [[0, 3, 7], [0, 128, 255], [(0, 0, 0), (0, 255, 0), (255, 0, 0)]])
def test_several_classes_come_back_as_they_were_painted(auto, values, tmp_path):
    values, (images, labels) = np.array(values, np.uint8), zip(*map(scene, range(3)), strict=True)
    predictor = auto.fit(images[:2], [values[own] for own in labels[:2]])
    found, chances = predictor.predict(images[2]), predictor.probabilities(images[2])
    for number in (1, 2):
        assert iou(np.atleast_3d(found == values[number]).all(2), labels[2] == number) > 0.7
    assert chances.shape == (3, 112, 112) and np.allclose(chances.sum(0), 1, atol=1e-5)
    predictor.save(tmp_path / "saved.safetensors")
    assert np.array_equal(fsslab.load_predictor(tmp_path / "saved.safetensors").predict(images[2]), found)


def select_tiling(predictor, image):
    return predictor._select_tilings([predictor.load_query(image)], batch_size=1)[0]


@pytest.mark.parametrize("class_count", [1, 2])
@pytest.mark.parametrize("batch_size", [3, 32])
def test_batched_probabilities_match_single_queries(class_count, batch_size, monkeypatch):
    images, labels = zip(*map(scene, range(5)), strict=True)
    method = fsslab.segmenter(image_size=112, precision="float32")
    predictor = method.fit(images[:2], [np.where(mask <= class_count, mask, 0) for mask in labels[:2]])
    wide = [scene(seed, (150, 230), count=2)[0] for seed in (5, 6)]
    queries = [images[2], wide[0], images[3][:90] // 2, images[4].repeat(2, 0).repeat(2, 1), wide[1], *images[3:]]
    expected = [predictor.probabilities(query) for query in queries]
    monkeypatch.setattr("fsslab.segmentation.auto.predictor.choose_batch_size", lambda *_: batch_size)
    actual = predictor.stream_predictions(map(predictor.load_query, queries))
    for prediction, mask, reference in zip(actual, predictor.predict_many(queries), expected, strict=True):
        summary = reference if class_count == 1 else [reference[0], reference[1:].max(0)]
        np.testing.assert_allclose(prediction.probabilities, summary, atol=1e-3)
        assert (mask != predictor.choose(reference)).mean() < 1e-3


def test_a_wider_scene_is_tiled_and_a_sharper_picture_is_not(auto):
    images, labels = zip(*map(scene, range(3)), strict=True)
    predictor = auto.fit(images[:2], [own == 1 for own in labels[:2]])
    wide, truth = scene(5, (280, 400), count=3)
    assert min(select_tiling(predictor, wide).zoom) > 2 and iou(predictor.predict(wide), truth == 1) > 0.7
    sharp, truth = (part.repeat(3, 0).repeat(3, 1) for part in (images[2], labels[2]))
    assert select_tiling(predictor, sharp).zoom == (1, 1) and iou(predictor.predict(sharp), truth == 1) > 0.7


def test_stitching_restores_a_map():
    tiling = Tiling((2.3, 1.4), cells=8, patch=2)
    whole = torch.rand(2, *tiling.size)
    assert torch.allclose(tiling.stitch((whole[:, *w] for w in tiling.windows(pixels=True)), pixels=True), whole)


def test_only_what_shrinking_would_lose_is_zoomed():
    line, block = np.zeros((2, 1792, 1792), bool)
    line[100:102], block[100:900, 100:900] = True, True
    assert detail_zoom([line], 448) == pytest.approx(4) and detail_zoom([block], 448) == 1


def test_held_out_scores_are_those_of_a_ridge_on_the_others():
    generator = torch.Generator().manual_seed(0)
    features, coverage = (list(torch.rand(5, *shape, generator=generator)) for shape in ((30, 6), (1, 30)))
    _, held_out = Probe.fit(features, coverage, shots=5)
    x, y = np.pad(torch.cat(features), ((0, 0), (0, 1)), constant_values=1), 2 * torch.cat(coverage, 1)[0] - 1
    expected = Ridge(5e-4 * 120, fit_intercept=False).fit(x[30:], y[30:]).predict(x[:30])
    assert held_out[0][0].numpy() == pytest.approx(expected, abs=1e-4)


def test_otsu_finds_two_modes():
    assert otsu(torch.tensor([[0.9, 5.0, 1.1, 1.0]]))[:, 0].tolist() == pytest.approx([3, 2])


def test_it_beats_its_baselines_on_real_lungs(shared):
    episodes = fsslab.load_dataset(shared / "data/segmentation/LungSegmentation").episodes(1, 3)
    ours, ridge = (
        fsslab.evaluate(fsslab.segmenter(name, image_size=224), episodes).score for name in ("auto", "ridge")
    )
    assert ours > ridge > fsslab.evaluate(fsslab.segmenter("all-foreground"), episodes).score + 15


@pytest.mark.parametrize("query_size", [(45, 70), (333, 190)])
def test_prediction_in_strips_equals_the_most_probable_class(query_size, monkeypatch):
    labels = np.kron(np.arange(9).reshape(3, 3) % 4, np.ones((20, 20))).astype(np.uint8)
    image = np.dstack([labels * 80, labels * 30, 255 - labels * 60])
    predictor = fsslab.segmenter(image_size=56).fit([image], [labels])
    predictor.zoom = 2.5
    query = np.tile(image, (6, 4, 1))[: query_size[0], : query_size[1]]
    expected = predictor.probabilities(query)
    monkeypatch.setattr("fsslab.segmentation.auto.predictor._MAX_SCORE_COUNT", 8000)
    monkeypatch.setattr(predictor, "_compute_probabilities", None)  # the path that holds every class at full size
    (actual,) = predictor.stream_predictions([predictor.load_query(query)])
    assert np.allclose(actual.probabilities, [expected[0], expected[1:].max(0)], atol=1e-3)
    assert (actual.mask != predictor.choose(expected)).mean() < 1e-3
