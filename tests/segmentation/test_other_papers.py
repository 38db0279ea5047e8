import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fsslab
from fsslab.data.images import resize_image
from fsslab.data.masks import resize_mask
from fsslab.segmentation.abcdfss import consistency
from fsslab.segmentation.anchors import project_features
from fsslab.segmentation.fptrans.regions import pooling
from fsslab.training.fptrans import boundary_weights, pairwise_loss
from tests.plain import abcdfss
from tests.plain.segmenters import SEGMENTERS


def test_abcdfss_has_the_gradient_of_infonce():
    generator = torch.Generator().manual_seed(0)
    moved, seen = (x.requires_grad_() for x in F.normalize(torch.randn(2, 3, 2, 9, 4, generator=generator), dim=4))
    plain = sum(abcdfss.consistency(o.mT, t.mT) for o, t in zip(moved, seen, strict=True))
    ours, expected = (torch.autograd.grad(loss, (moved, seen)) for loss in (consistency(moved, seen), plain))
    torch.testing.assert_close(ours, expected)


def test_patnets_two_numbers_correlate_as_the_full_transform(small_options, shots, layout):
    network = fsslab.segmenter("patnet", precision="float32", **small_options("patnet")).network
    query, support = (network.create_shots([shots[0][i]], [shots[1][i]]) for i in (0, 1))
    pairs = network.create_pairs(query.features, support)
    q, s = (shot.features[0][0, -1].flatten(0, 1).cpu() for shot in (query, support))
    mask = F.interpolate(torch.tensor(shots[1][1]).float()[None, None], (13, 17), mode="bilinear", align_corners=True)
    sides = torch.stack([1 - mask.flatten(), mask.flatten()])
    transform = F.normalize(network.anchors[0].cpu()).mT @ torch.linalg.pinv(F.normalize(sides @ s)).mT
    expected = F.normalize(s[sides[1] > 0] @ transform.mT) @ F.normalize(q @ transform.mT).mT
    support_rows = pairs.support[0][0, -1]
    actual = support_rows[support_rows.any(1)] @ pairs.query[0][0, -1, : len(q)].mT
    torch.testing.assert_close(actual.cpu(), expected, atol=2e-3, rtol=0)


def test_patnets_fine_tuning_moves_a_copy_of_the_anchors_as_the_plain_code_does(small_options, shots):
    method = fsslab.segmenter("patnet", precision="float32", device="cpu", **small_options("patnet") | {"steps": 2})
    images, masks = [resize_image(x, method.size) for x in shots[0]], [resize_mask(x, method.size) for x in shots[1]]
    predictor, plain = method.fit(images[:2], masks[:2]), SEGMENTERS["patnet"](method).fit(images[:2], masks[:2])
    query = method.network.extract_features([images[2]])
    tuned = predictor.tune_anchors(query, [project_features(query, shot) for shot in predictor.shots])
    plain.predict(images[2])
    start, found, wanted = (torch.cat([*own], 1) for own in (method.network.anchors, tuned, plain.network.anchors))
    assert (found - wanted).norm() < 0.1 * (wanted - start).norm()


@pytest.mark.parametrize("name", ["hsnet", "dfn", "abcdfss", "fptrans", "panet", "ridge"])
def test_the_benchmarks_baselines_give_the_same_masks(name, small_options, lesions):
    options = small_options(name) | {"abcdfss": {"steps": 3, "lr": 1.0}, "fptrans": {"steps": 0}}.get(name, {})
    method = fsslab.segmenter(name, precision="float32", device="cpu", **options)
    size = getattr(method, "size", (84, 84))
    images, masks = zip(*(lesions.load(item, size) for item in lesions.items()[:3]), strict=True)
    support = images[:2], [mask == 1 for mask in masks[:2]]
    found, wanted = (one.fit(*support).predict(images[2]) for one in (method, SEGMENTERS[name](method)))
    assert 0.005 < wanted.mean() < 0.995 and (found != wanted).mean() < 0.001


def test_fptrans_regions_share_out_each_shots_background():
    masks = np.zeros((2, 8, 8), np.uint8)
    masks[0, :4], masks[1, :, :2] = 1, 1
    weights = pooling(masks, 8, np.random.default_rng(0))
    assert torch.allclose(weights.sum(1), torch.ones(11)) and weights[0, :64].sum() == pytest.approx(0.5)
    assert ((weights > 0).sum(0) == 1).all() and not weights[1:6, 64:].any()
    assert np.array_equal(weights[0] > 0, masks.ravel() == 1)


def test_fptrans_losses():
    mask = np.zeros((1, 480, 480), np.uint8)
    mask[0, :100], mask[0, -1] = 1, 255
    assert boundary_weights(mask)[0, [100, 125, 479], 7] == pytest.approx([2, 1 + np.exp(-1), 0])
    labels = torch.tensor([[1, 0], [1, 0]]).view(1, 2, 1, 2)
    expected = (F.softplus(torch.tensor(-10.0)) + 2 * np.log(2)) / 3
    assert pairwise_loss(F.one_hot(labels).float(), labels) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["patnet", "fptrans"])
def test_a_missing_or_foreign_checkpoint_is_explained(name, small_options):
    with pytest.raises(fsslab.InputError, match=f"--method {name}"):
        fsslab.segmenter(name)
    with pytest.raises(fsslab.InputError, match=r"does not fit|is needed here"):
        fsslab.segmenter("hsnet", checkpoint=small_options(name)["checkpoint"])
