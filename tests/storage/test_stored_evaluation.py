import json
import shutil

import numpy as np
import pytest
from PIL import Image

import fsslab
from fsslab import InputError, studies
from fsslab.storage import write_text
from fsslab.storage.run_store import open_run, recompute_runs


class Threshold:
    def __init__(self, threshold):
        self.threshold = threshold

    def fit(self, images, masks):
        return self

    def predict(self, image):
        return image[..., 0] > self.threshold


def evaluate(method, data, count=3, **options):
    return fsslab.evaluate(method, data.episodes(count=count), size=32, **{"store": True} | options)


def test_a_repeated_episode_is_not_reported_as_resumed(data_directory, capsys):
    episodes = fsslab.load_dataset(data_directory).episodes(1, 60)
    results = fsslab.evaluate(Threshold(100), episodes, size=None, store=True)
    assert results.table["key"].duplicated().any()
    assert "Resumed" not in capsys.readouterr().err


def test_reuse_and_resumption_are_reported_and_force_recomputes(data_directory, capsys):
    data = fsslab.load_dataset(data_directory)
    messages = []
    for options in ({"count": 1}, {}, {}, {"force": True}):
        evaluate(Threshold(100), data, **options)
        messages.append(capsys.readouterr().err.partition(" ")[0])
    assert messages == ["", "Resumed", "Reused", ""]


def test_a_moved_dataset_is_reused_under_its_new_name(data_directory, capsys):
    evaluate(Threshold(100), fsslab.load_dataset(data_directory))
    copy_directory = shutil.copytree(data_directory, data_directory.with_name("moved"), copy_function=shutil.copyfile)
    results = evaluate(Threshold(100), fsslab.load_dataset(copy_directory))
    assert "Reused" in capsys.readouterr().err and results.record["data"]["name"] == "moved"


def test_a_subclass_and_a_changed_attribute_get_their_own_scores(data_directory):
    class Subclass(fsslab.segmentation.METHODS["copy-mask"]):
        def fit(self, images, masks):
            return Threshold(100)

    data = fsslab.load_dataset(data_directory)
    assert evaluate(Subclass(), data).score == 100 > evaluate(fsslab.segmenter("copy-mask"), data).score
    method = Threshold(100)
    assert evaluate(method, data).score == 100
    method.threshold = 0
    assert evaluate(method, data).score == 25


def test_an_unhashable_method_is_evaluated_and_not_stored(data_directory, cache_directory):
    method = Threshold(100)
    method.values = (value for value in range(3))
    with pytest.warns(match="not stored"):
        assert evaluate(method, fsslab.load_dataset(data_directory)).score == 100
    assert not (cache_directory / "runs").exists()


@pytest.mark.parametrize("store", [False, True])
def test_masks_edited_under_an_open_dataset_are_read_again(store, data_directory):
    data = fsslab.load_dataset(data_directory)
    assert evaluate(Threshold(0), data, store=store).score == 25
    for path in (data_directory / "masks").iterdir():
        mask = np.array(Image.open(path))
        mask[:, 8:16] = 0
        Image.fromarray(mask).save(path)
    assert evaluate(Threshold(0), data, store=store).score == 12.5


def test_polygons_edited_under_an_open_dataset_are_parsed_again(data_directory):
    def write_annotations(right, label="square"):
        for path in (data_directory / "images").glob("*.png"):
            shape = {"label": label, "points": [[2, 2], [right, 2], [right, 20], [2, 20]], "shape_type": "polygon"}
            record = {"version": "5", "shapes": [shape], "imagePath": path.name, "imageHeight": 32, "imageWidth": 32}
            path.with_suffix(".json").write_text(json.dumps(record))

    write_annotations(10)
    data = fsslab.load_dataset(data_directory / "images")
    initial_score = evaluate(Threshold(0), data).score
    write_annotations(30)
    expected_score = evaluate(Threshold(0), fsslab.load_dataset(data_directory / "images"), store=False).score
    assert evaluate(Threshold(0), data).score == expected_score > initial_score
    write_annotations(30, "renamed")
    with pytest.raises(InputError, match="Draw new"):
        evaluate(Threshold(0), data)


def test_every_image_of_an_in_memory_dataset_is_in_its_stamp():
    pairs = [(np.full((8, 8, 3), index, np.uint8), index % 2) for index in range(40)]
    data = fsslab.load_dataset(pairs)
    item = fsslab.data.Item("1", "39")
    stamp = data.stamp
    assert data.image(item).max() == 39
    pairs[39][0][:] = 0
    assert data.stamp != stamp and data.image(item).max() == 0


def test_the_stamp_of_a_split_covers_the_intensity_range_of_all_splits(tmp_path):
    def write_images(split, scale):
        for label in ("cat", "dog"):
            (tmp_path / "data" / split / label).mkdir(parents=True, exist_ok=True)
            pixels = scale * np.arange(256, dtype=np.uint16).reshape(16, 16) + ord(label[0])
            Image.fromarray(pixels).save(tmp_path / "data" / split / label / f"{split}.png")

    write_images("test", 3)
    stamps = []
    for scale in (4, 40):
        write_images("train", scale)
        stamps.append(fsslab.load_dataset(tmp_path / "data", split="test").stamp)
    assert stamps[0] != stamps[1]


def test_results_of_different_sizes_are_not_compared(lesions, tmp_path):
    episodes = lesions.episodes(1, 2)
    small, large = (fsslab.evaluate(Threshold(100), episodes, size=size) for size in (16, 32))
    with pytest.raises(InputError, match=r"size=\(16, 16\).*size=\(32, 32\)"):
        fsslab.compare(small, large)
    small.save(tmp_path / "results.json")
    assert fsslab.compare(small, fsslab.Results.load(tmp_path / "results.json")).value == 0


def test_force_recomputes_each_entry_once():
    values = iter(range(9))

    def load_value():
        return open_run("test", "a value", 1).load_or_compute_json("value", lambda: next(values))

    assert [load_value(), load_value()] == [0, 0]
    with recompute_runs(True), recompute_runs(False):
        assert [load_value(), load_value()] == [1, 1]
    assert load_value() == 1


def test_an_edited_probe_is_measured_again(lesions):
    study = studies.SegmentationStudy("smoke", progress=False)
    probes = [lambda subject, data, replicate: {"value": 1.0}, lambda subject, data, replicate: {"value": 2.0}]
    for probe in probes:
        study.measure(probe, int, [lesions])
    values = {
        json.loads(path.read_text())[1] for path in open_run("test", "", 0).directory.parents[1].rglob("values.json")
    }
    assert values == {'{"value": 1.0}', '{"value": 2.0}'}


def test_a_finding_is_reused_unless_it_is_damaged_or_forced(cache_directory, capsys):
    def is_reused(**options):
        finding = studies.run("conventions", preset="smoke", datasets=["synthetic-scans"], **options)
        assert finding.title != "damaged"
        return "Reused the stored finding" in capsys.readouterr().err

    assert [is_reused(), is_reused(), is_reused(force=True)] == [False, True, False]
    (path,) = cache_directory.rglob("finding.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"title": "damaged"}))
    assert not is_reused()


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_a_rewritten_file_keeps_its_mode(mode, tmp_path):
    path = tmp_path / "file.txt"
    path.touch()
    path.chmod(mode)
    write_text(path, "new")
    assert path.read_text() == "new" and path.stat().st_mode & 0o777 == mode
