import json
import os
import pickle

import numpy as np
import pytest
from PIL import Image

from fsslab.data.classification import find_loader
from fsslab.data.dataset import Item
from fsslab.errors import InputError
from tests.classification_data import layouts
from tests.classification_data.layouts import PHOTO, class_folders, picture, write

EXPECTED = {
    "ilsvrc_2012": ("ILSVRC2012_img_train", {"n01440764": 1, "n02085620": 1, "n02666196": 1}),
    "omniglot": ("omniglot-py", {"Greek/character01": 1, "Keble/character01": 1, "Tagalog/character01": 1}),
    "aircraft": ("fgvc-aircraft-2013b", {"707-320": 2, "Boeing 717": 2, "F/A-18": 2}),
    "cu_birds": ("CUB_200_2011", {"001.Black_footed_Albatross": 1, "002.Laysan_Albatross": 1}),
    "dtd": ("dtd", {"banded": 1, "waffled": 1}),
    "quickdraw": ("numpy_bitmap", {"The Eiffel Tower": 3, "cat": 3}),
    "fungi": ("", {"0000.Abortiporus biennis": 2, "0001.Achroomyces disciformis": 2}),
    "vgg_flower": ("flowers-102", {"001": 1, "077": 2}),
    "traffic_sign": ("GTSRB", {"00000": 1, "00001": 1}),
    "mscoco": ("", {"bicycle": 1, "person": 2}),
    "mnist": ("MNIST/raw", {"2": 1, "7": 2}),
    "cifar10": ("cifar-10-batches-py", {"airplane": 1, "automobile": 2}),
    "cifar100": ("cifar-100-python", {"apple": 1, "baby": 2}),
}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "unpacked"


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("name", EXPECTED)
def test_every_download_is_recognised_and_read(load, root, name, nested):
    top, counts = EXPECTED[name]
    getattr(layouts, name)(root / top if nested else root)
    data = pickle.loads(pickle.dumps(load(root)))
    assert (data.name, data.counts) == (name, counts)
    assert f"has {len(counts)} classes" in data.off_protocol[0]
    assert list(data.files()) and data.stamp == load(root).stamp
    for label, names in data.classes.items():
        for sample in names:
            image = data.image(Item(label, sample))
            assert (image.dtype, image.shape[2], image.flags.writeable) == (np.uint8, 3, False)
    if name in ("traffic_sign", "mnist", "cifar10", "cifar100"):
        assert data.splits == {"test": data.classes}


def test_omniglot_is_white_on_black(load, root):
    layouts.omniglot(root)
    image = load(root).image(Item("Greek/character01", "0108_01.png"))
    assert np.array_equal(image[..., 0], 255 * np.eye(105))


def test_aircraft_is_cropped_without_an_offset(load, root):
    layouts.aircraft(root)
    photo = np.asarray(Image.open(root / "data/images/0000005.jpg"))
    assert np.array_equal(load(root).image(Item("F/A-18", "0000005")), photo[5:15, 3:23])


def test_coco_boxes_are_widened_and_clipped(load, root):
    layouts.mscoco(root, table="instances_train2017.json")
    data, photo = load(root), np.asarray(Image.open(root / "train2017/000000000009.jpg"))
    assert np.array_equal(data.image(Item("person", "000000000009_2")), photo[7:14, 9:22])
    assert np.array_equal(data.image(Item("person", "000000000009_0")), photo[0:12, 29:40])
    assert data.left_out == {"empty boxes": ["000000000009_1"]}


def test_packed_rows_become_the_right_pixels(load, tmp_path):
    for build in layouts.quickdraw, layouts.mnist, layouts.cifar100:
        build(tmp_path / build.__name__)
    grey = np.resize(PHOTO, (3, 28, 28))[2]
    colour = np.dstack(np.resize(PHOTO, (3, 3, 32, 32))[2])
    assert np.array_equal(load(tmp_path / "quickdraw").image(Item("cat", "2"))[..., 1], grey)
    for name, label, pixels in ("mnist", "7", grey), ("cifar100", "baby", colour):
        expected = Image.fromarray(pixels).convert("RGB").resize((84, 84), Image.Resampling.LANCZOS)
        assert np.array_equal(load(tmp_path / name).image(Item(label, "2")), expected)


def test_flowers_count_from_one_and_missing_photos_are_named(load, root):
    layouts.vgg_flower(root)
    (root / "jpg/image_00003.jpg").unlink()
    data = load(root)
    assert [list(names) for names in data.classes.values()] == [["image_00002.jpg"], ["image_00001.jpg"]]
    assert data.left_out == {"listed but missing": ["image_00003.jpg"]}


def test_imagenet_drops_listed_duplicates(load, root):
    layouts.ilsvrc_2012(root)
    picture(root / "n01440764/n01440764_2.JPEG")
    write(root / "ImageNet_CUBirds_duplicates.txt", "## List\nn01440764/n01440764_2.JPEG  # Jay_1.jpg\n")
    assert list(load(root).classes["n01440764"]) == ["n01440764_1.JPEG"]


def test_a_pickle_cannot_run_code(load, root, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    layouts.cifar10(root)
    write(root / "test_batch", pickle.dumps(Payload()))
    with pytest.raises(InputError, match=r"test_batch.*mkdir"):
        load(root)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("content", [b"", b"[1, 2] damaged"])
@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("aircraft", "data/images_box.txt"),
        ("fungi", "val.json"),
        ("vgg_flower", "imagelabels.mat"),
        ("mscoco", "annotations/instances_train2017.json"),
        ("quickdraw", "cat.npy"),
        ("mnist", "t10k-images-idx3-ubyte.gz"),
        ("cifar100", "meta"),
    ],
)
def test_a_damaged_file_is_named(load, root, name, file, content):
    getattr(layouts, name)(root)
    write(root / file, content)
    with pytest.raises(InputError, match=file):
        load(root)


def test_class_folders_are_a_domain(load, tmp_path):
    root = class_folders(tmp_path / "faces", {"mask": 3, "no_mask": 2, "train": 1, "void": 0, ".hidden": 1})
    write(tmp_path / "faces.json", json.dumps({"author": "someone"}))
    data = load(root)
    assert (data.name, data.counts) == ("faces", {"mask": 3, "no_mask": 2, "train": 1})
    assert (data.splits, data.off_protocol) == ({}, [])
    assert np.array_equal(data.image(Item("mask", "2.png")), PHOTO[2:4, :2])
    with pytest.raises(InputError, match=r"no '7\.png' in class 'mask'"):
        data.image(Item("mask", "7.png"))


def test_an_image_is_decoded_once(load, root):
    data = load(class_folders(root, {"a": 1, "b": 1}))
    first = data.image(Item("a", "0.png"))
    (root / "a/0.png").unlink()
    assert data.image(Item("a", "0.png")) is first


def test_split_folders(load, root):
    class_folders(root, {"train/a": 2, "train/b": 2, "validation/c": 1, "test/a": 3, "test/d": 1, "meta": 0})
    data = load(root)
    assert data.counts == {"a": 5, "b": 2, "c": 1, "d": 1}
    assert data.narrow("val").counts == {"c": 1}
    assert np.array_equal(data.narrow("test").image(Item("a", "test/a/2.png")), PHOTO[2:4, :2])
    assert "'a', are in several splits" in data.off_protocol[0]


@pytest.mark.parametrize(
    "folders",
    [
        [],
        ["images"],
        ["images", "masks"],
        ["image", "groundTruth"],
        ["train", "test"],
        ["train/images", "train/masks"],
        ["pets/cat", "pets/dog", "cars/old", "cars/new"],
        ["flat", "other", "pets/cat", "pets/dog"],
        ["dtd/images/banded", "pets/cat", "pets/dog"],
    ],
)
def test_other_folders_are_not_misread(tmp_path, folders):
    assert find_loader(class_folders(tmp_path, dict.fromkeys(folders, 2))) is None


def test_classes_of_images_with_masks_are_not_misread(root):
    for label in class_folders(root, {"a": 1, "b": 1}).iterdir():
        picture(label / "0.jpg")
    assert find_loader(root) is None
