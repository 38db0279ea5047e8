import math

import pytest
from scipy.stats import ttest_ind

from fsslab.estimates import Estimate, average, sample_mean


@pytest.mark.parametrize(
    ("estimate", "expected"),
    [
        (Estimate(46.63, 0.25), "46.6 ± 0.5"),
        (Estimate(46.63, 0.01), "46.630 ± 0.020"),
        (Estimate(0.04, 0.1), "0.04 ± 0.20"),
        (Estimate(3.21e-4, 1e-5), "0.000321 ± 0.000020"),
        (Estimate(-3.21e-9, 1e-10), "-3.21e-09 ± 2e-10"),
        (Estimate(0.0123, math.nan), "0.012"),
        (Estimate(0, 0), "0.0 ± 0.0"),
        (Estimate(math.nan, math.nan), "nan"),
    ],
)
def test_estimate_is_printed_with_its_significant_digits(estimate, expected):
    assert str(estimate) == expected


def test_average_has_welch_degrees_of_freedom():
    samples = [1.0, 9.0, 20.0], [4.0, 4.5, 5.0, 5.5, 7.0, 3.0]
    assert average(map(sample_mean, samples)).freedom == pytest.approx(ttest_ind(*samples, equal_var=False).df)


def test_average_of_degenerate_estimates():
    assert average([Estimate(1, 2, 3), Estimate(1, 0, 50)]).freedom == 3
    assert average([Estimate(1, 2), Estimate(1, 1)]).freedom == math.inf
    assert average([Estimate(1, 0, 3), Estimate(2, 0, 3)]).margin == 0
    assert math.isnan(average([sample_mean([1.0]), Estimate(1, 1, 3)]).margin)
