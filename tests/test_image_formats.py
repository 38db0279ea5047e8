import struct
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from PIL import Image, ImageOps

import fsslab
from fsslab import InputError
from fsslab.data import read_image

ROWS, COLUMNS = np.mgrid[:48, :64]
DISC = np.hypot(ROWS - 24, COLUMNS - 24) < 14
NOISE = np.random.default_rng(0).normal(0, 1, DISC.shape)
RGB = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)


def draw_raster(foreground, background, dtype=np.uint16):
    return (np.where(DISC, foreground, background) + NOISE * (foreground - background) / 30).astype(dtype)


@pytest.fixture(scope="module")
def classifier():
    return fsslab.classifier("ncc", backbone=torch.nn.AdaptiveAvgPool2d(2))


@pytest.mark.parametrize(
    ("raster", "outlier", "region"),
    [
        (draw_raster(900, 300), 65535, np.s_[5, 5]),
        (draw_raster(900, 300), 65535, np.s_[:, 44:]),
        (draw_raster(30400, 30000), 0, np.s_[:, 44:]),
        (draw_raster(340, 300, np.int16), -32768, np.s_[:, 44:]),
        (draw_raster(340, 300, np.float32), np.finfo(np.float32).min, np.s_[:, 44:]),
        (draw_raster(340, 300, np.float32), np.nan, np.s_[:, 44:]),
        (draw_raster(0.7, 0.2, np.float32), 200, np.s_[5, 5]),
    ],
)
def test_outliers_and_fill_values_keep_the_contrast(raster, outlier, region):
    damaged = raster.copy()
    damaged[region] = outlier
    difference = read_image(damaged).astype(int) - read_image(raster)
    difference[region] = 0
    assert np.abs(difference).max() <= 8


def test_small_object_is_not_an_outlier():
    raster = np.random.default_rng(0).normal(200, 20, (400, 400))
    raster[50:56, 50:56] += 3000
    raster[200, 200] = 65535
    pixels = read_image(raster.astype(np.uint16))
    assert np.median(pixels) < 25 and pixels[50:56, 50:56].min() > 240


def test_declared_nodata_is_excluded_and_black(tmp_path):
    raster = draw_raster(340, 300, np.float32)
    raster[:, 44:] = 400
    tifffile.imwrite(tmp_path / "tile.tif", raster, extratags=[(42113, "s", 0, "400")])
    actual = read_image(tmp_path / "tile.tif")
    assert np.array_equal(actual[:, :44], read_image(raster[:, :44])) and not actual[:, 44:].any()


@pytest.mark.parametrize("value", [np.uint16(3000), np.float32(-40), np.float32(7.5)])
def test_constant_image_is_not_black(value):
    assert np.isin(read_image(np.full((8, 8), value)), (127, 128)).all()


@pytest.mark.parametrize("options", [{"byteorder": ">"}, {"compression": "lzw"}, {"planarconfig": "separate"}], ids=str)
@pytest.mark.parametrize("scale", [16, 257])
def test_tiff_storage_does_not_change_the_pixels(options, scale, tmp_path):
    samples = RGB * np.uint16(scale)
    samples = np.moveaxis(samples, 2, 0) if "planarconfig" in options else samples
    tifffile.imwrite(tmp_path / "image.tif", samples, photometric="rgb", **({"compression": "zlib"} | options))
    assert np.array_equal(read_image(tmp_path / "image.tif"), RGB)
    assert np.array_equal(read_image((RGB * np.uint16(scale)).astype(">u2")), RGB)


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "CMYK"])
def test_tiff_equals_its_rgb_conversion(mode, tmp_path):
    image = Image.fromarray(RGB).convert(mode)
    image.save(tmp_path / "image.tif")
    assert np.array_equal(read_image(tmp_path / "image.tif"), image.convert("RGB"))


def test_extra_bands_are_not_alpha(tmp_path):
    infrared = RGB[::-1, :, :1]
    Image.fromarray(np.dstack([RGB, infrared])).save(tmp_path / "four.tif")
    options = {"photometric": "minisblack", "planarconfig": "contig"}
    tifffile.imwrite(tmp_path / "five.tif", np.dstack([RGB, infrared, infrared]), **options)
    for source in [np.dstack([RGB, infrared]), *tmp_path.iterdir()]:
        assert np.array_equal(read_image(source), RGB)
    assert np.array_equal(read_image(RGB[..., :2]), RGB * [1, 1, 0])
    assert np.array_equal(read_image(np.dstack([RGB, DISC * np.uint8(255)])), np.where(DISC[..., None], RGB, 255))


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(orientation, suffix, tmp_path):
    image = Image.fromarray(RGB)
    image.getexif()[274] = orientation
    path = tmp_path / f"image.{suffix}"
    image.save(path, exif=image.getexif())
    with Image.open(path) as loaded:
        loaded.load()
        assert np.array_equal(read_image(loaded), ImageOps.exif_transpose(image))
    assert np.array_equal(read_image(path), ImageOps.exif_transpose(image))


def test_mistyped_exif_tag_changes_nothing(tmp_path):
    entries = struct.pack("<HHIHH", 274, 3, 1, 6, 0) + struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    Image.fromarray(RGB).save(tmp_path / "mistyped.jpg", exif=exif)
    Image.fromarray(RGB).save(tmp_path / "plain.jpg")
    assert np.array_equal(read_image(tmp_path / "mistyped.jpg"), np.rot90(read_image(tmp_path / "plain.jpg"), -1))


def test_warning_filters_are_unchanged_during_decoding(tmp_path, monkeypatch):
    Image.fromarray(RGB).save(tmp_path / "image.png")
    open_image = Image.open
    observed = []
    monkeypatch.setattr(Image, "open", lambda file: observed.append(list(warnings.filters)) or open_image(file))
    read_image(tmp_path / "image.png")
    assert observed == [warnings.filters]


@pytest.mark.parametrize("name", ["auto", "ncc"])
def test_saved_classifier_applies_the_support_range_to_queries(name, tmp_path):
    images = [draw_raster(scale, scale / 3) for scale in (1000, 1050, 4000, 3900)]
    predictor = fsslab.classifier(name, backbone="resnet18.a1_in1k").fit(images, ["dim", "dim", "bright", "bright"])
    predictor.save(tmp_path / "predictor.safetensors")
    for candidate in (predictor, fsslab.load_predictor(tmp_path / "predictor.safetensors")):
        assert candidate.read_query(images[0]).max() < 70
        assert candidate.predict([images[0]]) + candidate.predict([images[2]]) == ["dim", "bright"]
    Image.fromarray(images[0]).save(tmp_path / "query.png")
    table = fsslab.labelling.classify_files(predictor, tmp_path / "query.png", tmp_path / "labels.csv")
    assert table["label"].tolist() == ["dim"]


def test_saved_segmenter_applies_the_support_range_to_queries(tmp_path):
    predictor = fsslab.segmenter(image_size=56).fit([draw_raster(4000, 1000)], [DISC])
    predictor.save(tmp_path / "predictor.safetensors")
    query = draw_raster(1100, 1000)
    expected = predictor.probabilities(read_image(query, predictor.intensity_range))
    assert np.allclose(fsslab.load_predictor(tmp_path / "predictor.safetensors").probabilities(query), expected)
    assert not np.allclose(predictor.probabilities(read_image(query)), expected)


@pytest.mark.parametrize("directories", [("images", "images"), ("bright", "dim")])
def test_dataset_has_one_intensity_range(directories, tmp_path):
    for index, (directory, scale) in enumerate(zip(directories, (4000, 1000), strict=True)):
        (tmp_path / directory).mkdir(exist_ok=True)
        Image.fromarray(draw_raster(scale, scale / 3)).save(tmp_path / directory / f"{index}.png")
        if directory == "images":
            (tmp_path / "masks").mkdir(exist_ok=True)
            Image.fromarray(DISC).save(tmp_path / "masks" / f"{index}.png")
    data = fsslab.load_dataset(tmp_path)
    items = [fsslab.data.Item(label, name) for label, names in data.classes.items() for name in names]
    assert [data.image(item).max() for item in items] == [255, 64]


@pytest.mark.parametrize("convert", [torch.tensor, np.array, lambda label: torch.tensor([label])])
def test_tensor_labels_compare_by_value(convert, classifier):
    predictor = classifier.fit([RGB, RGB, RGB // 4, RGB // 4], list(map(convert, [3, 3, 5, 5])))
    assert predictor.classes == [3, 5] and predictor.predict([RGB // 4]) == [5]


@pytest.mark.parametrize(
    "labels",
    [pd.Series(["a", None, "b"], dtype=dtype) for dtype in ("string", "category", object)] + [["a", pd.NA, "b"]],
)
def test_missing_label_is_reported_with_its_index(labels, classifier):
    with pytest.raises(InputError, match=r"labels\[1\]` is missing"):
        classifier.fit([RGB] * 3, labels)


def test_evaluation_passes_reduced_photos_to_a_classifier(classifier, monkeypatch):
    photos = [(np.full((600, 800, 3), 200 * (index % 2) + index, np.uint8), index % 2) for index in range(4)]
    shapes = []
    fit = classifier.fit
    monkeypatch.setattr(classifier, "fit", lambda images, labels: shapes.append(images[0].shape) or fit(images, labels))
    fsslab.evaluate(classifier, fsslab.load_dataset(photos).episodes(shots=1, ways=2, count=2))
    assert shapes == [(84, 84, 3)] * 2


def test_classifier_does_not_hold_full_size_photos(classifier, tmp_path):
    path = tmp_path / "photo.bmp"
    Image.fromarray(RGB).resize((2000, 1500)).save(path)
    predictor = classifier.fit([path, RGB // 4], [0, 1])
    assert torch.equal(predictor.embed(predictor.support[0][:1]), predictor.embed([read_image(path)]))
    tracemalloc.start()
    classifier.fit([path] * 24, [0, 1] * 12).predict([path] * 24)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 12 * 2000 * 1500 * 3
