"""Both layouts of the network against the reference implementation."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fsslab.backbones.pyramid import PyramidBackbone
from fsslab.optim import SAM, SingularValues
from fsslab.runtime import Runtime, seeded
from fsslab.segmentation import AdapterSpec
from fsslab.segmentation.network import Network
from tests.plain.hsnet import PlainNetwork, pixels

ADAPTERS = ["none", "dfn", "deep,lora", "deep,conv,serial", "shallow", "decoder"]


def network(adapter, backbone="resnet18.a1_in1k", precision="float32", device="cpu"):
    with seeded(0):
        return Network(PyramidBackbone(backbone, Runtime.choose(device, precision)), AdapterSpec.parse(adapter))


def create_pairs(fast, query, support, mask):
    return fast.create_pairs(fast.extract_features([query]), fast.create_shots([support], [mask]))


def compute_loss(fast, images, masks):
    return fast.compute_losses(create_pairs(fast, *images[:2], masks[1]), torch.tensor(masks[0])[None]).mean()


def compute_self_loss(fast, images, masks):
    shots = fast.create_shots(images, masks)
    return fast.compute_losses(fast.create_self_pairs(shots), shots.targets).mean()


def plain_loss(plain, images, masks):
    return plain.loss(pixels(images[0]), torch.tensor(masks[0])[None], pixels(images[1]), torch.tensor(masks[1])[None])


def assert_same_gradients(fast, plain):
    for name, parameter in plain.named_parameters():
        difference = fast.get_parameter(name).grad - parameter.grad
        assert difference.norm() <= 5e-3 * parameter.grad.norm() + 1e-8, name


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_logits_and_gradients_match(adapter, shots, layout):
    images, masks = shots
    fast = network(adapter)
    plain = PlainNetwork(fast)
    expected = plain(pixels(images[0]), pixels(images[1]), torch.tensor(masks[1])[None])
    logits = fast(create_pairs(fast, *images[:2], masks[1]), masks[0].shape)
    assert (logits - expected).abs().max() < 1e-4 * expected.abs().max()
    compute_loss(fast, images, masks).backward()
    plain_loss(plain, images, masks).backward()
    assert_same_gradients(fast, plain)


def test_a_batch_of_self_queries_matches_at_the_papers_support_grid(lesions, layout):
    images, masks = zip(*(lesions.load(item, (264, 300)) for item in lesions.items()[:2]), strict=True)
    fast = network("dfn", "resnet50.tv_in1k")
    plain = PlainNetwork(fast)
    compute_self_loss(fast, images, [mask == 1 for mask in masks]).backward()
    batch, truth = torch.cat([pixels(image) for image in images]), torch.tensor(np.stack(masks))
    plain.loss(batch, truth, batch, truth).backward()
    assert_same_gradients(fast, plain)
    assert sum(parameter.numel() for parameter in fast.adapters.parameters()) == 5_505_024
    assert sum(parameter.numel() for parameter in fast.hpn_learner.parameters()) == 2_573_794


@pytest.mark.parametrize("cover", ["full", "corner", "scattered"])
def test_unusual_masks_match(cover, shots, layout):
    images, (mask, *_) = shots
    mask = np.random.default_rng(0).random(mask.shape) < {"full": 1, "corner": 0, "scattered": 0.05}[cover]
    mask[0, 0] = True
    fast = network("dfn")
    expected = PlainNetwork(fast)(pixels(images[0]), pixels(images[1]), torch.tensor(mask)[None])
    assert (
        fast(create_pairs(fast, *images[:2], mask), mask.shape) - expected
    ).abs().max() < 1e-4 * expected.abs().max()


def test_mask_between_the_sample_points_has_nonzero_weights(shots, layout):
    images, (mask, *_) = shots
    speck = np.zeros_like(mask)
    speck[4, 4] = True
    fast = network("none")
    together = fast.create_shots(images[:2], [speck, mask]).masks
    alone = fast.create_shots(images[1:2], [mask]).masks
    for batch_mask, single_mask in zip(together, alone, strict=True):
        assert batch_mask.weights[0].any()
        assert torch.equal(batch_mask.weights[1], single_mask.weights[0])


@pytest.mark.parametrize("size", [(72, 40), (160, 96), (264, 300)])
def test_bfloat16_gradients_follow_float32(size, lesions):
    """oneDNN's own bfloat16 weight gradients are garbage on some of these grids."""
    image, mask = lesions.load(lesions.items()[0], size)
    gradients = []
    for precision in ("float32", "bfloat16"):
        fast = network("dfn", precision=precision)
        compute_self_loss(fast, [image], [mask == 0]).backward()
        gradients.append({name: p.grad.flatten() for name, p in fast.named_parameters()})
    for name, exact in gradients[0].items():
        assert F.cosine_similarity(exact, gradients[1][name], dim=0, eps=1e-30) > 0.9, name


def test_one_sam_svn_step_matches_explicit_factors(shots):
    images, masks = shots
    fast, rho, rate = network("dfn"), 0.5, 0.1
    plain = PlainNetwork(fast)
    start = {name: parameter.detach().clone() for name, parameter in plain.named_parameters()}
    factors = {name: torch.linalg.svd(w) for name, w in start.items() if name.startswith("adapters")}
    values = {name: s.clone().requires_grad_() for name, (_, s, _) in factors.items()}
    batch = pixels(images[0]), pixels(images[1]), torch.tensor(masks[1])[None]

    def loss_at(weights):
        return F.cross_entropy(torch.func.functional_call(plain, weights, batch), torch.tensor(masks[0])[None].long())

    first = loss_at({name: u @ values[name].diag() @ vh for name, (u, _, vh) in factors.items()})
    slopes = dict(zip(values, torch.autograd.grad(first, list(values.values())), strict=True))
    norm = torch.cat(list(slopes.values())).norm()
    moved = start | {name: u @ (s + rho * slopes[name] / norm).diag() @ vh for name, (u, s, vh) in factors.items()}
    moved = {name: weight.clone().requires_grad_() for name, weight in moved.items()}
    gradients = dict(zip(moved, torch.autograd.grad(loss_at(moved), list(moved.values())), strict=True))

    sam = SAM(fast, torch.optim.SGD(fast.parameters(), rate), SingularValues(fast.adapters.parameters(), rho))
    sam.step(lambda: compute_loss(fast, images, masks))
    plain_loss(plain, images, masks).backward()
    for name, parameter in fast.named_parameters():
        assert (parameter.grad - gradients[name]).norm() <= 5e-3 * gradients[name].norm() + 1e-8, name
        torch.testing.assert_close(parameter.detach(), start[name] - rate * parameter.grad)
    name = "adapters.0.factors.0"
    assert (plain.get_parameter(name).grad - gradients[name]).norm() > 0.03 * gradients[name].norm()
