import json
import pickle

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as rle

import fsslab
from fsslab.data import Item
from fsslab.data.masks import VOID

NAMES = "scan 1", "scan 10", "é.v2"


def photo(i):
    return np.random.default_rng(i).integers(256, size=(40, 60, 3), dtype=np.uint8)


def box(i):
    mask = np.zeros((40, 60), np.uint8)
    mask[5 : 20 + i, 10 : 30 + 2 * i] = 1
    return mask


def write(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def fill(root, image, mask, names=NAMES):
    for i, name in enumerate(names):
        write(root / image.format(name), photo(i))
        write(root / mask.format(name), 255 * box(i))


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.jpg", "masks/{}.png"),
        ("JPEGImages/{}.JPG", "Annotations/{}_gt.bmp"),
        ("img/{}_training.tif", "GT/{}_manual1.gif"),
        ("scans/{}.png", "ground_truth/mask-{}.png"),
        ("{}.jpg", "labels/{}.png"),
        ("{}.jpg", "{}.png"),
        ("{}.tif", "{}.png"),
        ("{}.png", "{}_mask.png"),
        ("{}.png", "{}-wound.tif"),
        ("{}.png", "{}Seg.png"),
        ("{}.png", "roi_{}.png"),
        ("{}_img.png", "{}_label.png"),
        ("image_{}.png", "mask_{}.png"),
        ("unpacked/images/{}.png", "unpacked/masks/{}.png"),
    ],
)
def test_every_image_gets_its_own_mask(tmp_path, image, mask):
    fill(tmp_path, image, mask)
    write(tmp_path / image.format("unlabelled"), photo(9))
    (tmp_path / "Thumbs.db").write_text("")
    data = pickle.loads(pickle.dumps(fsslab.load_dataset(tmp_path)))
    assert data.task == "segmentation" and len(data) == 3 and len(data.left_out["image without a mask"]) == 1
    (label,) = data.classes
    for i, name in enumerate(NAMES):
        assert np.array_equal(data.mask(Item(label, image.format(name))), box(i))


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{part}/images/{{}}.png", "{part}/masks/{{}}.png"),
        ("images/{part}/{{}}.png", "masks/{part}/{{}}.png"),
        ("{part}_images/{{}}.png", "{part}_masks/{{}}.png"),
        ("{part}/{{}}.png", "{part}/{{}}_mask.png"),
    ],
)
@pytest.mark.parametrize("parts", [("train", "valid"), ("train", "car")])
def test_subfolders_are_splits_or_classes(tmp_path, image, mask, parts):
    for part in parts:
        fill(tmp_path, image.format(part=part), mask.format(part=part))
    data = fsslab.load_dataset(tmp_path)
    assert len(data) == 6
    assert (set(data.splits), set(data.classes)) == (
        ({"train", "val"}, {"object"}) if "valid" in parts else (set(), set(parts))
    )


def test_a_mask_of_several_classes_gives_a_sample_of_each(tmp_path):
    labels = box(0) + 2 * box(0)[::-1, ::-1] * (1 - box(0))
    labels[0] = VOID
    for name, values in {"a": labels, "b": labels, "c": 2 * box(1), "d": 0 * labels}.items():
        write(tmp_path / "images" / f"{name}.png", photo(0))
        write(tmp_path / "masks" / f"{name}.png", values)
    data = fsslab.load_dataset(tmp_path)
    assert data.counts == {"class 1": 2, "class 2": 3} and data.left_out == {"empty mask": ["d.png"]}
    assert np.array_equal(data.mask(Item("class 2", "images/a.png")), np.where(labels == VOID, VOID, labels == 2))


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        (["{}_lung.png", "{}_heart.png"], "could be the mask of"),
        (["masks/{}.png", "masks/{}_2.png"], "could be the mask of"),
        (["masks/{}.png", "masks/{}.bmp"], "stand for the same sample"),
        (["masks/{}.png", "labels/{}.png"], "unclear which of"),
    ],
)
def test_ambiguous_pairing_is_said(tmp_path, masks, message):
    for mask in masks:
        fill(tmp_path, "images/{}.png" if "/" in mask else "{}.png", mask)
    with pytest.raises(fsslab.InputError, match=message):
        fsslab.load_dataset(tmp_path)


def test_masks_are_never_paired_by_their_order(tmp_path):
    for i, (image, mask) in enumerate(zip("abc", "xyz", strict=True)):
        write(tmp_path / "images" / f"{image}.png", photo(i))
        write(tmp_path / "masks" / f"{mask}.png", 255 * box(i))
    with pytest.raises(fsslab.InputError, match=r"compare x\.png with a\.png"):
        fsslab.load_dataset(tmp_path)


def test_a_mask_that_lost_its_image_takes_no_other(tmp_path):
    fill(tmp_path, "images/{}.png", "masks/{}.png", ["dog_1", "dog_2"])
    (tmp_path / "images/dog_2.png").unlink()
    for i in range(1, 4):
        write(tmp_path / f"images/cat_{i}.png", photo(i))
    assert fsslab.load_dataset(tmp_path).classes == {"object": ["images/dog_1.png"]}


def test_photographs_of_masks_are_still_classes(tmp_path):
    for i in range(6):
        write(tmp_path / ("with_mask", "without_mask", "other")[i % 3] / f"{i // 3}.jpg", photo(i))
    assert fsslab.load_dataset(tmp_path).task == "classification"


def test_coco(tmp_path):
    code = rle.encode(np.asfortranarray(box(1)))
    outlines = [
        [[10, 5, 30, 5, 30, 20, 10, 20]],
        code | {"counts": code["counts"].decode()},
        {"size": [40, 60], "counts": [80, 40, 2280]},
        [],
    ]
    stored = {
        "images": [{"id": i, "file_name": rf"C:\export\{i}.jpg", "height": 40, "width": 60} for i in range(4)],
        "annotations": [{"image_id": i, "category_id": 7, "segmentation": own} for i, own in enumerate(outlines)],
        "categories": [{"id": 7, "name": "wound"}],
    }
    for i in range(4):
        write(tmp_path / "photos" / f"{i}.jpg", photo(i))
    (tmp_path / "annotations").mkdir()
    (file := tmp_path / "annotations/all.json").write_text(json.dumps(stored), encoding="utf-8-sig")
    for data in map(fsslab.load_dataset, (tmp_path, file)):
        masks = [data.load(item)[1] for item in data.items()]
        assert data.counts == {"wound": 3} and len(data.left_out["image without an outline"]) == 1
        assert np.array_equal(masks[0], box(0)) and np.array_equal(masks[1], box(1))
        assert masks[2].sum() == masks[2][:, 2].sum() == 40
    file.write_text(json.dumps(stored)[:200])
    with pytest.raises(fsslab.InputError, match=r"Cannot read .*all\.json"):
        fsslab.load_dataset(tmp_path)


def test_labelme(tmp_path):
    shapes = [
        {"label": "leaf", "shape_type": "rectangle", "points": [[29, 19], [10, 5]]},
        {"label": "spot", "shape_type": "circle", "points": [[20, 12], [23, 16]]},
        {"label": "leaf", "points": [[40, 30], [50, 30], [50, 35], [40, 35]]},
    ]
    write(tmp_path / "a.jpg", photo(0))
    stored = {"version": "5", "shapes": shapes, "imagePath": r"..\old\a.jpg", "imageHeight": 40, "imageWidth": 60}
    (tmp_path / "a.json").write_text(json.dumps(stored))
    data = fsslab.load_dataset(tmp_path)
    leaf, spot = (data.load(Item(label, "a.jpg"))[1] for label in ("leaf", "spot"))
    expected = box(0)
    expected[30:36, 40:51] = 1
    assert np.array_equal(leaf + spot, expected) and spot.sum() == pytest.approx(np.pi * 5.5**2, rel=0.1)


def test_crack_forest(shared):
    data = fsslab.load_dataset(shared / "data/segmentation/CrackForest")
    assert len(data) == 30 and 0 < data.load(data.items()[0])[1].mean() < 0.1
