import numpy as np
import pytest
import torch
from torch import nn

from fsslab import InputError, analysis


def test_a_style_changes_amplitudes_and_keeps_phases():
    images, styles = torch.rand(2, 3, 3, 12, 10, generator=torch.Generator().manual_seed(0))
    shifted = np.fft.fft2(analysis.shift_style(images, styles, 0.25))
    before, theirs = np.fft.fft2(images), np.fft.fft2(styles)
    expected = (0.75 * abs(before) + 0.25 * abs(theirs)) * before / abs(before)
    assert np.allclose(shifted, expected, atol=1e-3)


def test_style_robustness_of_a_model_that_reads_brightness():
    model = nn.AdaptiveAvgPool2d(1)
    batches = [(torch.full((2, 1, 4, 4), grey),) for grey in (1.0, 2.0)]
    table = analysis.style_robustness(model, lambda m, b: m(b[0]).mean(), batches, torch.full((1, 1, 4, 4), 5.5))
    assert table["rise"].tolist() == pytest.approx([1, 2, 3, 4])


def test_seed_fluctuation_is_the_range():
    assert analysis.seed_fluctuation([61.0, 63.5, 62.0]).value == 2.5
    with pytest.raises(InputError, match="two seeds"):
        analysis.seed_fluctuation([61.0])


def test_proxy_distance_runs_from_chance_to_perfect():
    x, y = np.random.default_rng(0).normal(size=(2, 300, 4))
    assert abs(analysis.proxy_distance(x, y)) < 0.3 and analysis.proxy_distance(x, y + 10) == 2


def test_the_flops_of_a_backward_pass_are_counted():
    layer, x = nn.Linear(5, 7, bias=False), torch.ones(3, 5)
    assert analysis.flops_of(lambda: layer(x).sum().backward()) == 2 * analysis.count_flops(layer, x) == 4 * 3 * 5 * 7
