"""Each processor's kernels against PyTorch's direct ones. Any x86 processor can run them all."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fsslab import kernels, products, winograd
from fsslab.analysis.layers import quicken_second_derivatives
from fsslab.runtime import seeded
from fsslab.segmentation import norms
from fsslab.winograd import Tiling


@pytest.fixture(params=["AVX2", "AVX512"])
def capability(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: request.param)
    for module in (kernels, winograd):
        monkeypatch.setattr(module, "onednn_is_quicker", lambda: request.param == "AVX512")
    return request.param


def random(*shapes):
    with seeded(0):
        return [torch.randn(shape, requires_grad=True) for shape in shapes]


def assert_close(found, wanted):
    for one, other in zip(found, wanted, strict=True):
        assert one.shape == other.shape and (one - other).abs().max() < 5e-5 * other.abs().max()


@pytest.mark.parametrize(
    ("images", "height", "width", "gap", "side"),
    [(2, 3, 3, 1, 3), (40, 8, 7, 1, 4), (1, 50, 50, 4, 5), (25, 11, 17, 2, 6), (2, 1, 1, 1, 3)],
)
def test_winograd_and_its_gradients(images, height, width, gap, side, capability):
    x, weight, bias, gradient = random(
        (images, 5, height * gap, width), (7, 5, 3, 3), 7, (images, 7, height * gap, width)
    )
    y = F.conv2d(x, weight, bias, padding=(gap, 1), dilation=(gap, 1))
    wanted, tiling = (y, *torch.autograd.grad(y, (x, weight), gradient)), Tiling.of(x, gap)
    with torch.no_grad():
        kernel = tiling.kernel(weight)
        both = tiling.convolve(x, kernel, bias), tiling.convolve(gradient, kernel, adjoint=True)
        assert_close((*both, tiling.weight_gradient(x, gradient)), wanted)
    assert tiling.side == side


def derivatives(function, inputs):
    """The value, the gradients of its squares, and a second derivative."""
    y = function(*inputs)
    first = torch.autograd.grad(y.square().sum(), inputs, retain_graph=True)
    slopes = torch.autograd.grad(y.square().sum(), inputs, create_graph=True)
    return y, *first, *torch.autograd.grad(sum(slope.square().sum() for slope in slopes), inputs)


def test_convolve(capability):
    inputs = random((3, 256, 24, 12), (258, 256, 3, 3), 258)
    assert kernels.winograd_tiling(*inputs[:2], gap=2)
    found = derivatives(lambda *given: kernels.convolve(*given, gap=2), inputs)
    assert_close(found, derivatives(lambda *given: F.conv2d(*given, padding=(2, 1), dilation=(2, 1)), inputs))


def test_products():
    inputs = random((3, 20, 16), (3, 9, 16))
    assert_close(derivatives(products.inner_products, inputs), derivatives(lambda a, b: a @ b.mT, inputs))
    a, b = random((2, 6, 4, 5), (2, 3, 8, 5))
    assert_close([products.pixel_products(a, b[:, :, ::2])], [torch.einsum("nahw,nbhw->ab", a, b[:, :, ::2])])


@pytest.mark.parametrize(("rows", "inner", "columns"), [(5, 7, 900), (700, 512, 300), (64, 2000, 64)])
def test_quick_products_keep_float32_and_the_users_setting(rows, inner, columns):
    a, b = random((2, rows, inner), (2, inner, columns))
    with pytest.raises(KeyboardInterrupt), products.quick_products(), products.quick_products():
        found = a @ b, a[0] @ b[0]
        raise KeyboardInterrupt
    assert_close(found, (a.double() @ b.double(), a[0].double() @ b[0].double()))
    assert torch.get_float32_matmul_precision() == "highest"


def test_norms():
    x, mix, bias = random((3, 8, 5, 4), (3, 8, 5, 4), 8)
    epsilon, norm = torch.tensor([0.1, 1e-5, 2, 0.5, torch.inf])[:, None], nn.GroupNorm(4, 8)
    found = derivatives(lambda x: mix * norms.unit(x, epsilon), [x])
    assert_close(found, derivatives(lambda x: mix * x / (x.norm(dim=-1, keepdim=True) + epsilon), [x]))

    def dense(x, bias):
        planes = F.pad(x, (0,) * 7 + (2,)) + bias[:, None, None]
        return mix * norm(planes.movedim(1, 0)[None])[0].movedim(0, 1)[:3]

    found = derivatives(lambda *given: mix * norms.sparse_group_norm(norm, *given, 5), [x, bias])
    assert_close(found, derivatives(dense, [x, bias]))


def test_the_layers_for_curvature():
    with seeded(0):
        plain = nn.Sequential(nn.Conv2d(4, 6, 3, 2, 1), nn.BatchNorm2d(6), nn.Tanh(), nn.Conv2d(6, 4, 2, 1, 1, 2, 2))
        plain(x := 1 + torch.randn(3, 4, 9, 8))
    quicken_second_derivatives(quick := copy.deepcopy(plain.eval()))
    assert type(quick[0]) is not nn.Conv2d
    assert_close(*(derivatives(lambda *_, model=model: model(x), [*model.parameters()]) for model in (quick, plain)))
