"""Detection of formats and splits, and resolution of annotation files."""

import base64
import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import fsslab
from fsslab import InputError
from fsslab.data import Item, load_episodes
from fsslab.data.split_names import detect_splits
from fsslab.studies.domains import held_out
from fsslab.training.job import source_splits

MASK = np.zeros((20, 30), np.uint8)
MASK[2:8, 4:14] = 1
RECTANGLE = {"label": "leaf", "shape_type": "rectangle", "points": [[4, 2], [13, 7]]}


def write_image(path, pixels=None, **options):
    if pixels is None:
        pixels = np.random.default_rng(list(bytes(path))).integers(256, size=(20, 30, 3), dtype=np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return pixels


def write_pairs(root, image_pattern, mask_pattern):
    for index in (1, 2, 3):
        write_image(root / image_pattern.format(index))
        write_image(root / mask_pattern.format(index), 255 * MASK)


def write_coco(path, file_names, size=(20, 30)):
    polygon = [4, 2, 14, 2, 14, 8, 4, 8]
    dimensions = {"height": size[0], "width": size[1]} if size else {}
    document = {
        "images": [{"id": name, "file_name": name, **dimensions} for name in file_names],
        "annotations": [{"image_id": name, "category_id": 1, "segmentation": [polygon]} for name in file_names],
        "categories": [{"id": 1, "name": "leaf"}],
    }
    path.write_text(json.dumps(document))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("train test holdout", "train test holdout"),
        ("Training validation2 external", "train val external"),
        ("train holdout", "train holdout"),
        ("trainA testA", "train test"),
        ("train car", ""),
        ("bullet_train test_tube apple pear plum", ""),
    ],
)
def test_split_names_are_distinguished_from_class_names(names, expected):
    assert list(detect_splits(names.split()).values()) == expected.split()


@pytest.mark.parametrize(
    ("image_pattern", "mask_pattern"),
    [
        ("SPLIT/images/{}.png", "SPLIT/masks/{}.png"),
        ("images/SPLIT/{}.png", "masks/SPLIT/{}.png"),
        ("SPLIT/{}.jpg", "SPLIT/{}.png"),
        ("SPLIT/cat/{}.jpg", "SPLIT/cat/{}.png"),
        ("SPLIT/{}.png", "SPLITannot/{}.png"),
        ("SPLIT/{}.png", "SPLIT_labels/{}_L.png"),
    ],
)
def test_extra_directory_does_not_merge_splits(tmp_path, image_pattern, mask_pattern):
    for split in ("train", "test", "holdout"):
        write_pairs(tmp_path, image_pattern.replace("SPLIT", split), mask_pattern.replace("SPLIT", split))
    dataset = fsslab.load_dataset(tmp_path)
    assert set(dataset.splits) == {"train", "test", "holdout"}
    for subset, split in (source_splits(dataset, None)[0], "train"), (held_out(dataset), "test"):
        expected_names = [image_pattern.replace("SPLIT", split).format(index) for index in (1, 2, 3)]
        assert [item.name for item in subset.items()] == expected_names


def test_classification_splits_with_extra_directory_and_excluded_files(tmp_path):
    for split in ("train", "test", "holdout"):
        for label in "ab":
            write_image(tmp_path / split / label / "0.png")
    write_image(tmp_path / "train/a/nested/1.png")
    (tmp_path / "train/a/2.heic").touch()
    dataset = fsslab.load_dataset(tmp_path)
    assert len(dataset) == 6 and len(dataset.narrow("train")) == 2
    assert dataset.left_out == {
        "image without an annotation": ["train/a/nested/1.png"],
        "unused file": ["train/a/2.heic"],
    }


def test_fss_class_in_two_lists_is_not_trained_on(tmp_path):
    for label in ("apple", "pear", "sea_lion"):
        write_pairs(tmp_path / label, "{}.jpg", "{}.png")
    (tmp_path / "trn.txt").write_text("apple\npear")
    (tmp_path / "test.txt").write_text("apple\nsea lion")
    splits = fsslab.load_dataset(tmp_path).splits
    assert list(splits["train"]) == ["pear"] and list(splits["test"]) == ["apple", "sea_lion"]


def test_kitti_layout_is_segmentation(tmp_path):
    for name in ("semantic", "semantic_rgb", "instance"):
        write_pairs(tmp_path / "training", "image_2/{}.png", name + "/{}.png")
    write_image(tmp_path / "testing/image_2/1.png")
    dataset = fsslab.load_dataset(tmp_path)
    assert {path.parent.name for path in dataset.files()} == {"image_2", "semantic"}
    assert len(dataset.narrow("train")) == 3 and len(dataset.left_out["image without an annotation"]) == 7


def test_masks_are_detected_by_content_unless_format_overrides(tmp_path):
    write_pairs(tmp_path, "raw/{}.png", "lesion/{}.png")
    assert fsslab.load_dataset(tmp_path).counts == {"object": 3}
    assert fsslab.load_dataset(tmp_path, format="classification").counts == {"lesion": 3, "raw": 3}
    with pytest.raises(InputError, match="Unknown format 'yolo'"):
        fsslab.load_dataset(tmp_path, format="yolo")


def test_options_select_among_annotations(tmp_path):
    for name in ("masks", "labels"):
        write_pairs(tmp_path, "images/{}.png", name + "/{}.png")
    write_coco(tmp_path / "coco.json", ["1.png"])
    with pytest.raises(InputError, match="`masks`"):
        fsslab.load_dataset(tmp_path)
    assert {path.parent.name for path in fsslab.load_dataset(tmp_path, masks="labels").files()} == {"images", "labels"}
    assert fsslab.load_dataset(tmp_path, format="coco").classes == {"leaf": ["images/1.png"]}


@pytest.mark.parametrize(
    ("file_name", "text", "mode"),
    [
        ("class_names.txt", "_background_\ncrack\nrust", "P"),
        ("class_names.txt", "crack\nrust", "L"),
        ("labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncrack:9,9,200::\nrust:1,2,3::", "RGB"),
        ("labelmap.txt", "rust:1,2,3::\nbackground:0,0,0::\ncrack:9,9,200::", "P"),
    ],
)
def test_voc_export_uses_its_class_file_and_split_lists(tmp_path, file_name, text, mode):
    (tmp_path / "SegmentationClass").mkdir()
    for name, class_index in {"a": 1, "b": 2, "c": 2}.items():
        write_image(tmp_path / f"JPEGImages/{name}.jpg")
        mask = Image.fromarray(MASK * class_index)
        if mode != "L":
            mask.putpalette([0, 0, 0, 9, 9, 200, 1, 2, 3])
        mask.convert(mode).save(tmp_path / f"SegmentationClass/{name}.png")
    (tmp_path / file_name).write_text(text)
    (tmp_path / "ImageSets/Segmentation").mkdir(parents=True)
    (tmp_path / "ImageSets/Segmentation/test.txt").write_text("c")
    dataset = fsslab.load_dataset(tmp_path)
    assert dataset.splits == {"train": {"crack": ["a"], "rust": ["b"]}, "test": {"rust": ["c"]}}
    assert np.array_equal(dataset.mask(Item("rust", "b")), MASK)


@pytest.mark.parametrize("prefix", ["", "JPEGImages/", "C:\\export\\"])
def test_missing_coco_image_is_not_substituted(tmp_path, prefix):
    for name in ("JPEGImages/1.jpg", "JPEGImages/2.jpg", "JPEGImages/3.png", "other/3.jpg", "Visualization/3.jpg"):
        write_image(tmp_path / name)
    write_coco(tmp_path / "annotations.json", [f"{prefix}{index}.jpg" for index in (1, 2, 3)], size=None)
    dataset = fsslab.load_dataset(tmp_path)
    assert dataset.classes == {"leaf": ["JPEGImages/1.jpg", "JPEGImages/2.jpg"]}
    assert dataset.left_out["listed but missing"] == [f"{prefix}3.jpg"]
    assert len(dataset.left_out["image without an annotation"]) == 3
    assert np.array_equal(dataset.load(dataset.items()[0])[1], MASK)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_coco_coordinates_of_unrotated_pixels_follow_exif(tmp_path, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    write_image(tmp_path / "1.png", 255 * MASK, exif=exif)
    write_coco(tmp_path / "coco.json", ["1.png"])
    image, mask = fsslab.load_dataset(tmp_path).load(Item("leaf", "1.png"))
    assert mask.shape == (30, 20) and np.array_equal(image[..., 0] > 0, mask)


@pytest.mark.parametrize("storage", ["file", "embedded", "both"])
def test_labelme_with_stale_path_sorted_keys_and_no_size(tmp_path, storage):
    expected_images = []
    for index in range(3):
        path = tmp_path / f"{index}.png"
        expected_images.append(write_image(path))
        image_data = None if storage == "file" else base64.encodebytes(path.read_bytes()).decode()
        shapes = [RECTANGLE, {"label": "leaf", "points": [[1, 1]]}]
        document = {"flags": "x" * 9000, "imageData": image_data, "imagePath": f"{index + 1}.png", "shapes": shapes}
        path.with_suffix(".json").write_text(json.dumps(document))
        if storage == "embedded":
            path.unlink()
    dataset = fsslab.load_dataset(tmp_path)
    images, masks = zip(*map(dataset.load, dataset.items()), strict=True)
    assert np.array_equal(images, expected_images) and np.array_equal(masks, [MASK] * 3)
    assert dataset.left_out == {"shape with too few points": ["0.json", "1.json", "2.json"]}


def test_isic_with_images_copied_into_class_directories(tmp_path):
    for directory in ("", "{0}/"):
        image_pattern = "ISIC2018_Task1-2_Training_Input/" + directory + "ISIC_{0}.jpg"
        write_pairs(tmp_path, image_pattern, "ISIC2018_Task1_Training_GroundTruth/ISIC_{}_segmentation.png")
    assert fsslab.load_dataset(tmp_path).classes == {"1": ["ISIC_1"], "2": ["ISIC_2"], "3": ["ISIC_3"]}


def test_symbolic_link_cycles_are_skipped(tmp_path):
    for label, other in ("a", "b"), ("b", "a"):
        write_image(tmp_path / label / "0.png")
        (tmp_path / label / "sibling").symlink_to(f"../{other}")
        (tmp_path / f"root_{label}").symlink_to(".")
    (tmp_path / "a/self").symlink_to("self")
    assert fsslab.load_dataset(tmp_path).counts == {"a": 1, "b": 1}


def test_loading_and_sampling_do_not_import_torch(tmp_path):
    write_pairs(tmp_path, "images/{}.png", "masks/{}.png")
    script = "import sys, fsslab; fsslab.load_dataset(sys.argv[1]).episodes(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).strip() == "False"


def test_episode_table_accepts_names_with_spaces(tmp_path):
    write_pairs(tmp_path, "scan {}.png", "scan {}_mask.png")
    (tmp_path / "episodes.csv").write_text("class,query,supports\nobject,scan 1.png,scan 3.png scan 2.png")
    (episode,) = load_episodes(tmp_path / "episodes.csv", fsslab.load_dataset(tmp_path))
    assert [item.name for item in episode.support] == ["scan 3.png", "scan 2.png"]


def test_short_exhaustive_list_is_a_seeded_sample(tmp_path):
    for label in "abcdef":
        write_pairs(tmp_path / label, "{}.jpg", "{}.png")
    dataset = fsslab.load_dataset(tmp_path)
    queries = {episode.query[0] for seed in range(40) for episode in dataset.episodes(1, 3, seed)}
    assert queries == set(dataset.items())
    assert list(dataset.episodes(1, 3, 1)) == list(dataset.episodes(1, seed=1)[:3])
    assert [episode.query[0] for episode in dataset.episodes(shuffle=False)] == dataset.items()


def test_kitti_road_masks_are_paired_despite_a_word_inside_their_names(tmp_path):
    for scene in ("um", "umm", "uu"):
        write_pairs(tmp_path / "training", f"image_2/{scene}_{{}}.png", f"gt_image_2/{scene}_road_{{}}.png")
    write_pairs(tmp_path / "training", "image_2/um_{}.png", "gt_image_2/um_lane_{}.png")
    dataset = fsslab.load_dataset(tmp_path)
    names = [path.name for path in dataset.files()]
    assert len(dataset) == 9 and names[::2] == [name.replace("_road", "") for name in names[1::2]]
    assert len(dataset.left_out["mask without an image"]) == 3
