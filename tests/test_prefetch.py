import warnings

import numpy as np
import pytest
from PIL import Image

from fsslab.data.images import read_image
from fsslab.data.prefetch import map_in_threads


@pytest.mark.parametrize("enabled", [False, True])
def test_results_keep_their_order_and_an_error_its_position(enabled):
    results = map_in_threads(lambda value: 1 / value, range(-300, 5), lambda result: 8, enabled=enabled)
    assert [next(results) for _ in range(300)] == [1 / value for value in range(-300, 0)]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_large_results_limit_the_number_of_pending_items():
    items = iter(range(1000))
    results = map_in_threads(abs, items, lambda result: 2**30)
    assert [next(results) for _ in range(20)] == list(range(20))
    assert next(items) == 21


def test_reading_in_threads_leaves_the_warning_filters_unchanged(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(200, 200, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "image.png")
    expected = list(warnings.filters)
    images = list(map_in_threads(read_image, [tmp_path / "image.png"] * 100, lambda image: image.nbytes))
    assert all(np.array_equal(image, pixels) for image in images)
    assert warnings.filters == expected
