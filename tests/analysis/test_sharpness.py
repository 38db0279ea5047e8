import copy

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

from fsslab import InputError, analysis
from fsslab.backbones.frozen import freeze
from fsslab.runtime import Runtime, seeded

with seeded(0):
    X, Y = torch.randn(50, 4).double(), torch.randint(3, (50,))
    MODEL = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3)).double()
BATCHES = list(zip(X.split(20), Y.split(20), strict=True))


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def dense_hessian(prefix=""):
    model = copy.deepcopy(MODEL).eval()
    weights = {name: p.detach() for name, p in model.named_parameters() if name.startswith(prefix)}

    def of(vector):
        parts = vector.split([w.numel() for w in weights.values()])
        trial = {name: part.view_as(w) for (name, w), part in zip(weights.items(), parts, strict=True)}
        return F.cross_entropy(torch.func.functional_call(model, trial, X), Y)

    return torch.autograd.functional.hessian(of, torch.cat([w.flatten() for w in weights.values()]))


@pytest.mark.parametrize("block", [None, "3"])
def test_curvature_matches_a_dense_hessian(block):
    hessian, subset = dense_hessian(block or ""), {"parameters": block and [block]}
    top = analysis.top_eigenvalues(MODEL, loss, BATCHES, count=3, tolerance=1e-6, **subset)
    assert [e.value for e in top] == pytest.approx(torch.linalg.eigvalsh(hessian).flip(0)[:3].tolist())
    assert all(e.converged and 0 < e.error < e.value for e in top)
    trace = analysis.hessian_trace(MODEL, loss, BATCHES, probes=300, **subset)
    assert abs(trace.value - hessian.trace()) < 3 * trace.error < 0.2 * hessian.trace()


def test_an_unfinished_iteration_says_so():
    (top,) = analysis.top_eigenvalues(MODEL, loss, BATCHES, steps=2)
    assert not top.converged and (torch.linalg.eigvalsh(dense_hessian()) - top.value).abs().min() <= top.residual


def test_curvature_reaches_through_attention():
    vit = timm.models.VisionTransformer(img_size=8, patch_size=4, embed_dim=8, depth=1, num_heads=2, num_classes=3)
    (top,) = analysis.top_eigenvalues(vit, loss, [(torch.rand(4, 3, 8, 8), Y[:4])], parameters=["blocks.0.attn"])
    assert top.converged and top.value > 0


def test_small_noise_raises_the_loss_by_half_the_trace():
    rise = analysis.loss_fluctuation(MODEL, loss, BATCHES, deviation=1e-3, draws=300)
    assert abs(rise.value - 0.5e-6 * dense_hessian().trace()) < 3 * rise.error < 0.2 * rise.value


def test_landscapes_ignore_a_rescaling_that_keeps_the_function():
    with seeded(0):
        model = nn.Sequential(nn.Linear(4, 6, bias=False), nn.ReLU(), nn.Linear(6, 3)).double()
    rescaled = copy.deepcopy(model)
    rescaled[0].weight.data *= 10
    rescaled[2].weight.data /= 10
    ours, theirs = (analysis.loss_landscape(m, loss, BATCHES, dimensions=2, points=3) for m in (model, rescaled))
    assert ours["loss"].tolist() == pytest.approx(theirs["loss"].tolist()) and ours["loss"].nunique() == 9
    assert ours.iloc[4].tolist() == pytest.approx([0, 0, loss(model, (X, Y)).item()])


@pytest.mark.parametrize("name", ["hessian_trace", "top_eigenvalues", "loss_fluctuation", "loss_landscape"])
def test_an_interrupt_leaves_the_model_untouched(name):
    before, calls = copy.deepcopy(MODEL.state_dict()), []

    def interrupted(model, batch):
        if len(calls) == 2:
            raise KeyboardInterrupt
        calls.append(batch)
        return loss(model, batch)

    with pytest.raises(KeyboardInterrupt):
        getattr(analysis, name)(MODEL, interrupted, BATCHES)
    torch.testing.assert_close(MODEL.state_dict(), before, atol=0, rtol=0)
    assert MODEL.training and all(p.grad is None and p.requires_grad for p in MODEL.parameters())


def test_a_mistyped_parameter_is_refused():
    with pytest.raises(InputError, match="no parameter under 'head'"):
        analysis.hessian_trace(MODEL, loss, BATCHES, parameters=["3", "head"])


def test_counts():
    """ResNet-18's published cost at 224 pixels is 1.81 billion multiply-adds."""
    resnet, image = timm.create_model("resnet18"), torch.zeros(1, 3, 224, 224)
    assert analysis.count_parameters(resnet) == 11_689_512
    assert analysis.count_flops(resnet, image) == pytest.approx(2 * 1.81e9, rel=0.005)
    assert analysis.count_flops(freeze(resnet, Runtime.choose("cpu", "float32")), image) == pytest.approx(
        2 * 1.81e9, rel=0.005
    )
    assert analysis.count_parameters(resnet, trainable=True) == 0


def test_millions_of_weights_do_not_bias_the_top_eigenvalue():
    model = nn.Linear(4000, 3000, bias=False)
    (top,) = analysis.top_eigenvalues(model, lambda model, _: model.weight.square().sum(), [None])
    assert top.value == pytest.approx(2, rel=2e-4)


class Viewing(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).view(len(x), -1)


def test_a_landscape_of_a_network_that_cannot_be_channels_last():
    viewing, batch = Viewing(2, 3, 3), (torch.rand(5, 2, 4, 4), Y[:5])
    flattening = nn.Sequential(nn.Conv2d(2, 3, 3), nn.Flatten())
    flattening[0].load_state_dict(viewing.state_dict())
    found, wanted = (analysis.loss_landscape(model, loss, [batch])["loss"].tolist() for model in (viewing, flattening))
    assert found == pytest.approx(wanted, rel=1e-5)


MEASUREMENTS = {
    "trace": lambda *args, **options: analysis.hessian_trace(*args, probes=3, **options).value,
    "eigenvalue": lambda *args, **options: analysis.top_eigenvalues(*args, **options)[0].value,
    "fluctuation": lambda *args, **options: analysis.loss_fluctuation(*args, draws=3, **options).value,
    "landscape": lambda *args, **options: analysis.loss_landscape(*args, points=3, **options)["loss"].std(),
}


@pytest.mark.parametrize("measure", MEASUREMENTS.values(), ids=MEASUREMENTS)
def test_loss_closed_over_the_original_model_is_measured(measure):
    model = copy.deepcopy(MODEL)
    actual = measure(model, lambda _, batch: loss(model, batch), BATCHES)
    assert actual == pytest.approx(measure(MODEL, loss, BATCHES))
    torch.testing.assert_close(model.state_dict(), MODEL.state_dict(), atol=0, rtol=0)
    assert model[1].training
    with pytest.raises(InputError, match="does not depend on the weights"):
        measure(MODEL, lambda _, batch: loss(model, batch), BATCHES)


def test_original_model_can_be_a_fixed_reference():
    teacher = copy.deepcopy(MODEL).eval()
    rise = analysis.loss_fluctuation(teacher, lambda model, batch: F.mse_loss(model(X), teacher(X)), [None], draws=2)
    assert rise.value > 0


@pytest.mark.parametrize("measure", MEASUREMENTS.values(), ids=MEASUREMENTS)
def test_unused_parameters_have_zero_sharpness(measure):
    actual = measure(MODEL, lambda model, batch: loss(model[:3], batch), BATCHES, parameters=["3"])
    assert actual == pytest.approx(0, abs=1e-14)


@pytest.mark.parametrize("name", ["trace", "eigenvalue"])
def test_hessian_is_zero_for_a_linear_loss_and_an_error_for_a_detached_loss(name):
    assert MEASUREMENTS[name](MODEL, lambda model, batch: model(batch[0]).mean(), BATCHES, parameters=["3"]) == 0
    with pytest.raises(InputError, match="differentiably"):
        MEASUREMENTS[name](MODEL, torch.no_grad()(loss), BATCHES)


@pytest.mark.parametrize("parameters", [["3"], ["3.bias"], ["1"]])
def test_landscape_varies_for_zero_weights_and_for_vectors(parameters):
    model = copy.deepcopy(MODEL)
    if parameters[0].startswith("3"):
        nn.init.zeros_(model[3].weight)
        nn.init.zeros_(model[3].bias)
    assert analysis.loss_landscape(model, loss, BATCHES, points=3, parameters=parameters)["loss"].nunique() == 3
