"""The Triton kernels against their PyTorch definitions: on CUDA if there is a GPU, else in Triton's interpreter."""

import pytest
import torch

from fsslab.segmentation import folded_volumes, fused_ops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float32, torch.bfloat16] if DEVICE == "cuda" else [torch.float32]

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def kernels():
    pytest.importorskip("triton")
    from fsslab.segmentation import triton_ops

    with pytest.MonkeyPatch.context() as patch:
        if DEVICE == "cpu":
            patch.setattr(triton_ops, "_CHUNK_COUNT", 4)  # the interpreter runs one program at a time
        yield triton_ops.KERNELS


def draw_normal(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype).requires_grad_()


def compute_derivatives(function, arguments, order):
    """Return the outputs, and the first or second derivatives of a random projection of them."""
    variables = [value for value in arguments if torch.is_tensor(value) and value.requires_grad]
    outputs = function(*arguments)
    outputs = [outputs] if torch.is_tensor(outputs) else list(outputs)
    loss = sum((output * draw_normal(*output.shape, seed=9).detach()).pow(order).sum() for output in outputs)
    derivatives = torch.autograd.grad(loss, variables, create_graph=order == 2)
    if order == 2:
        derivatives = torch.autograd.grad(sum(gradient.square().sum() for gradient in derivatives), variables)
    return [*outputs, *derivatives]


def assert_kernel_matches(kernels, function, *arguments, order=1):
    tolerance = 1e-2 if arguments[0].dtype == torch.bfloat16 else 1e-4
    actual_values = compute_derivatives(kernels[function], arguments, order)
    for actual, expected in zip(actual_values, compute_derivatives(function, arguments, order), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert (actual.float() - expected).norm() < tolerance * expected.float().norm()


def create_normalise_arguments(channel_count, dtype):
    weights = draw_normal(2, 13, seed=1).detach().clamp(0, 1)
    return draw_normal(2, 3, 13, channel_count, dtype=dtype), weights


def create_fold_arguments(tap_count, height, width, stride, dtype):
    position_count = fused_ops.align_count(height * width)
    return draw_normal(2, tap_count, position_count, position_count, dtype=dtype), height, width, stride


def create_group_norm_arguments(row_count, channel_count, dtype):
    halves = [draw_normal(2, row_count, 3 * channel_count, seed=seed, dtype=dtype) for seed in (0, 1)]
    return *halves, *(draw_normal(channel_count, seed=seed) for seed in (2, 3, 4)), 4, 1e-5


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("channel_count", [2, 384])
def test_normalise_features(kernels, channel_count, dtype):
    assert_kernel_matches(kernels, fused_ops.normalise_features, *create_normalise_arguments(channel_count, dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("geometry", [(3, 5, 7, 2), (4, 9, 6, 4)])
def test_fold_correlation(kernels, geometry, dtype):
    assert_kernel_matches(kernels, fused_ops.fold_correlation, *create_fold_arguments(*geometry, dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("row_count", "channel_count"), [(50, 16), (701, 128)])
def test_apply_group_norm(kernels, row_count, channel_count, dtype):
    arguments = create_group_norm_arguments(row_count, channel_count, dtype)
    assert_kernel_matches(kernels, fused_ops.apply_group_norm, *arguments)


def test_second_derivatives(kernels):
    float32 = torch.float32
    assert_kernel_matches(kernels, fused_ops.normalise_features, *create_normalise_arguments(384, float32), order=2)
    assert_kernel_matches(kernels, fused_ops.fold_correlation, *create_fold_arguments(3, 5, 7, 2, float32), order=2)
    assert_kernel_matches(kernels, fused_ops.apply_group_norm, *create_group_norm_arguments(50, 16, float32), order=2)


@pytest.mark.skipif(DEVICE != "cuda", reason="There is no CUDA device")
def test_cuda_uses_the_kernels(kernels):
    assert folded_volumes._load_kernels(torch.device("cuda", 0)) == kernels
