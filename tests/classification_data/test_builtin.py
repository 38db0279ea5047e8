import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from fsslab.data.classification import SAMPLES, from_torchvision
from fsslab.data.dataset import Item
from fsslab.errors import InputError
from tests.classification_data.layouts import PHOTO, class_folders


@pytest.mark.parametrize("name", [name for name in SAMPLES if name != "digits"])
def test_a_synthetic_domain_is_a_function_of_its_seed(name):
    data, again, other = SAMPLES[name](), pickle.loads(pickle.dumps(SAMPLES[name]())), SAMPLES[name](seed=1)
    assert (data.name, data.synthetic, list(data.splits)) == (name, True, ["train", "val", "test"])
    assert sum(map(len, data.splits.values())) == len(data.classes)
    label = data.narrow("val").episodes(count=1)[0].query[0].label
    image = data.image(Item(label, "0"))
    assert image.shape == (84, 84, 3) and np.array_equal(image, again.image(Item(label, "0")))
    assert not np.array_equal(image, data.image(Item(label, "1")))
    assert not np.array_equal(image, other.image(Item(label, "0")))
    assert data.fingerprint == again.fingerprint != other.fingerprint != other.narrow("test").fingerprint


def test_digits_are_real_and_span_the_bytes():
    data = SAMPLES["digits"]().narrow("test")
    assert (len(data), len(data.classes), data.synthetic) == (1797, 10, False)
    assert data.image(Item("1", "1")).max() == 255


@pytest.mark.parametrize("transform", [None, ToTensor()])
def test_an_image_folder_keeps_its_names_and_pixels(tmp_path, transform):
    data = from_torchvision(ImageFolder(class_folders(tmp_path, {"cat": 2, "dog": 3}), transform))
    assert data.counts == {"cat": 2, "dog": 3} and len(list(data.files())) == 5
    assert np.array_equal(data.image(Item("dog", "4")), PHOTO[2:4, :2])


def test_labels_are_those_that_indexing_gives(tmp_path):
    folder = ImageFolder(class_folders(tmp_path, {"cat": 2, "dog": 3}), target_transform=lambda y: y + 5)
    assert from_torchvision(folder).counts == {"5": 2, "6": 3}
    assert from_torchvision(Subset(folder, [0, 4, 3])).counts == {"5": 1, "6": 2}


def test_sets_with_other_pixels_have_other_fingerprints():
    sets = [TensorDataset(torch.full((2, 1, 6, 5), value), torch.arange(2)) for value in (0.2, 0.6)]
    first, second = map(from_torchvision, sets)
    assert first.image(Item("1", "1")).shape == (6, 5, 3) and first.fingerprint != second.fingerprint


@pytest.mark.parametrize("dataset", [[], [(PHOTO, [1, 2])], [(PHOTO, None)], [PHOTO], iter([])])
def test_other_objects_are_refused(dataset):
    with pytest.raises(InputError, match=r"is empty|no indexable set"):
        from_torchvision(dataset)
