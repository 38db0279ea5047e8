import numpy as np
import pytest
import torch
from ckatorch.core import cka_base, cka_batch
from scipy.spatial.distance import cdist
from scipy.stats import ortho_group
from torch import nn

from fsslab import InputError, analysis
from fsslab.runtime import seeded

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(40, 9))
Y = np.tanh(X @ RANDOM.normal(size=(9, 60))) + RANDOM.normal(size=(40, 60))


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("width", [5, 60])
def test_cka_agrees_with_ckatorch(kernel, unbiased, width):
    """Its RBF median counts the diagonal's zeros, which narrows the kernel a little."""
    expected = cka_base(torch.tensor(X), torch.tensor(Y[:, :width]), kernel, unbiased).item()
    tolerance = 1e-9 if kernel == "linear" else 1e-2
    assert analysis.cka(X, torch.tensor(Y[:, :width]), kernel=kernel, unbiased=unbiased) == pytest.approx(
        expected, abs=tolerance
    )


def rbf(rows):
    distances = cdist(rows, rows, "sqeuclidean")
    return np.exp(-distances / (2 * np.quantile(distances[distances > 0], 0.5, method="lower")))


def test_rbf_cka_matches_its_formula():
    centring = np.eye(40) - 1 / 40
    a, b = (centring @ rbf(rows) @ centring for rows in (X, Y))
    assert analysis.cka(X, Y, kernel="rbf") == pytest.approx((a * b).sum() / np.linalg.norm(a) / np.linalg.norm(b))


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_cka_ignores_rotation_scale_and_shift(kernel):
    moved = 1e-7 * (Y @ ortho_group.rvs(60, random_state=0) + 1000)
    assert analysis.cka(X, moved, kernel=kernel) == pytest.approx(analysis.cka(X, Y, kernel=kernel))


def test_only_the_unbiased_estimate_of_wide_noise_is_near_zero():
    a, b = np.random.default_rng(1).normal(size=(2, 40, 2000))
    assert analysis.cka(a, b) > 0.9 > 0.1 > abs(analysis.cka(a, b, unbiased=True))


def test_bad_features():
    for other, message in [(Y[:30], "domain_similarity"), (np.ones((40, 2)), "undefined"), (Y * np.nan, "finite")]:
        with pytest.raises(InputError, match=message):
            analysis.cka(X, other)


def network():
    with seeded(0):
        return nn.Sequential(nn.Linear(9, 12), nn.ReLU(inplace=True), nn.BatchNorm1d(12), nn.Linear(12, 4))


def test_taps_see_values_before_an_in_place_relu_and_leave_no_trace():
    model, batch = network(), torch.tensor(X).float()
    (found,) = analysis.activations(model, [batch], ["0", "1"])
    assert torch.equal(found["0"], model[0](batch)) and found["1"].min() == 0
    assert model.training and not model[0]._forward_hooks and model[2].num_batches_tracked == 0
    with pytest.raises(InputError, match="Unknown layer 'head'"):
        next(analysis.activations(model, [batch], ["head"]))


def test_streamed_layer_pairs_agree_with_ckatorch():
    model, batches = network().eval(), torch.tensor(X).float().view(4, 10, 9)
    first, last = (torch.stack([part(batch) for batch in batches]).detach() for part in (model[0], model))
    within = analysis.layer_cka(model, iter(batches), ["0", "3"])
    assert within.loc["0", "3"] == pytest.approx(cka_batch(first, last).item(), abs=1e-5)
    between = analysis.layer_cka(model, iter(batches), ["0", "3"], network(), ["3"])
    np.testing.assert_allclose(between["3"], [within.loc["0", "3"], 1])


def test_domain_similarity_ranks_domains_whatever_the_order_and_sizes():
    random = np.random.default_rng(2)
    mixing, other = random.normal(size=(2, 6, 200))
    source, same, far = (random.normal(size=(n, 6)) @ m for n, m in ((80, mixing), (33, mixing), (50, other)))
    near, apart = analysis.domain_similarity(source, same), analysis.domain_similarity(source, far)
    assert near.relative == pytest.approx(1, abs=0.15) and near.floor < 0.1
    assert apart.value == pytest.approx(apart.floor, abs=0.03)
    assert analysis.domain_similarity(source[::-1], random.permutation(same)) == near


def test_mmd_matches_its_formula_and_its_test_is_calibrated():
    x, y = X[:15], X[15:] + 0.8
    kernel = rbf(np.vstack([x, y])) - np.eye(40)
    expected = kernel[:15, :15].sum() / (15 * 14) + kernel[15:, 15:].sum() / (25 * 24) - 2 * kernel[:15, 15:].mean()
    assert analysis.mmd(x, y) == pytest.approx((expected, 0.001), abs=1e-3, rel=1e-9)
    nulls = [
        analysis.mmd(*pair, permutations=99).p_value for pair in np.random.default_rng(3).normal(size=(200, 2, 10, 3))
    ]
    assert 3 <= sum(p <= 0.05 for p in nulls) <= 19


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_constant_layer_has_zero_cka(kernel):
    model = network()
    nn.init.constant_(model[0].bias, -100)
    table = analysis.layer_cka(model, torch.tensor(X).float().split(10), ["0", "1", "3"], kernel=kernel)
    np.testing.assert_allclose(table, np.diag([1, 0, 0]), atol=1e-12)


class Rearrange(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


@pytest.mark.parametrize("token_count", [5, 8])
@pytest.mark.parametrize(
    "rearrange",
    [
        lambda x: x.transpose(0, 1),
        lambda x: x.permute(1, 2, 0),
        lambda x: x.flatten(0, 1),
        lambda x: x.transpose(0, 1).flatten(0, 1),
    ],
)
def test_layer_cka_is_independent_of_the_output_layout(rearrange, token_count):
    with seeded(0):
        batches = torch.randn(22, token_count, 4).split(8)
    table = analysis.layer_cka(nn.Sequential(nn.Tanh(), Rearrange(rearrange)), batches, ["0", "1"])
    np.testing.assert_allclose(table, 1, rtol=1e-5)


def test_layer_cka_detects_sequence_first_input():
    with seeded(0):
        model = nn.Sequential(nn.Linear(4, 4), nn.TransformerEncoderLayer(4, 2, 8))
        batches = torch.randn(2, 8, 8, 4)
    transposing = nn.Sequential(Rearrange(lambda x: x.transpose(0, 1)), *model)
    expected = analysis.layer_cka(transposing, batches.transpose(1, 2), ["1", "2"]).to_numpy()
    np.testing.assert_allclose(analysis.layer_cka(model, batches, ["0", "1"]), expected, rtol=1e-5)
    np.testing.assert_allclose(analysis.layer_cka(model, batches, ["0", "1"], batch_axis=1), expected, rtol=1e-5)
