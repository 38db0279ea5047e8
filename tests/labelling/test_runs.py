import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fsslab
from fsslab.labelling import LabelProject, MaskProject, batch, classify_files, segment_files
from fsslab.storage.outputs import MANIFEST_NAME
from fsslab.viz.editors import Painter

IMAGES = np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8)
MASK = np.tri(32, dtype=bool)


def write_image(path, index=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(IMAGES[index]).save(path)


def fit_segmenter(mask=MASK):
    return fsslab.segmenter("copy-mask").fit([IMAGES[0]], [mask])


def create_classifier():
    return fsslab.classifier("ncc", backbone="resnet18.a1_in1k", image_size=64)


@pytest.fixture
def photos(tmp_path):
    for index in range(len(IMAGES)):
        write_image(tmp_path / f"photos/{index}.png", index)
    return tmp_path / "photos"


@pytest.fixture
def project(photos):
    project = MaskProject(photos, fsslab.segmenter("copy-mask"))
    project.paint("0.png", MASK)
    return project


@pytest.fixture
def interrupt_run(monkeypatch):
    """Return a function that interrupts a run at 2.png, and returns the list of the file names read afterwards."""

    def interrupt_run(run):
        read_names = []
        load_files = batch._load_files
        is_interrupting = True

        def load_until_interrupt(rows, load, **options):
            for file, image in load_files(rows, load, **options):
                if is_interrupting and file.name == "2.png":
                    raise KeyboardInterrupt
                read_names.append(file.name)
                yield file, image

        monkeypatch.setattr(batch, "_load_files", load_until_interrupt)
        monkeypatch.setattr(batch, "_is_accelerated", lambda predictor: False)
        with pytest.raises(KeyboardInterrupt):
            run()
        is_interrupting = False
        read_names.clear()
        return read_names

    return interrupt_run


def test_interrupted_segmentation_resumes_and_keeps_retouched_masks(photos, tmp_path, interrupt_run):
    expected = segment_files(fit_segmenter(), photos, tmp_path / "reference")
    read_names = interrupt_run(lambda: segment_files(fit_segmenter(), photos, photos))
    (photos / "0_mask.png").write_bytes(b"retouched")
    os.utime(photos / "1.png", (0, 0))
    assert segment_files(fit_segmenter(), photos, photos).equals(expected)
    assert read_names == ["1.png", "2.png", "3.png"]
    assert (photos / "0_mask.png").read_bytes() == b"retouched"


def test_another_predictor_does_not_reuse_an_interrupted_run(photos, tmp_path, interrupt_run):
    interrupt_run(lambda: segment_files(fit_segmenter(), photos, tmp_path / "out"))
    segment_files(fit_segmenter(~MASK), photos, tmp_path / "out")
    assert np.array_equal(np.asarray(Image.open(tmp_path / "out/0_mask.png")) > 0, ~MASK)


def test_interrupted_classification_resumes(photos, tmp_path, interrupt_run, monkeypatch):
    monkeypatch.setattr(batch, "_JOURNAL_INTERVAL", 2)
    predictor = create_classifier().fit(list(IMAGES[:2]), [("a", 1), 7])
    expected = classify_files(predictor, photos, tmp_path / "reference.csv")
    read_names = interrupt_run(lambda: classify_files(predictor, photos, photos / "labels.csv"))
    assert classify_files(predictor, photos, photos / "labels.csv").equals(expected)
    assert read_names == ["2.png", "3.png"]


def test_every_query_entry_gets_a_row(photos):
    long_name = "é" * 125 + ".png"
    write_image(photos / "day2/0.png")
    write_image(photos / long_name)
    (photos / "empty").mkdir()
    (photos / "loop").symlink_to(".")
    (photos / "0.nii").touch()
    for overwrite in (False, True):
        table = segment_files(fit_segmenter(), photos, photos / "out", overwrite=overwrite).set_index("file")
        assert {Path(file).name for file in table["error"].dropna().index} == {"0.nii", "empty"}
        assert sum((photos / "out" / name).is_file() for name in table["mask"].dropna()) == 6
    assert table.loc[str(photos / "day2/0.png"), "mask"] == "day2/0_mask.png"


def test_project_reports_subdirectories_and_unsupported_files(project, photos):
    write_image(photos / "day2/0.png")
    (photos / "scan.nii").touch()
    for _ in range(2):
        table = project.run()
        assert {Path(file).name for file in table.dropna(subset="error")["file"]} == {"day2", "scan.nii"}


@pytest.mark.parametrize("name", ["predicted/1_mask.png", "predicted/masks.csv", "predictor.safetensors"])
def test_project_does_not_replace_edited_results(project, name):
    project.run()
    path = project.out / name
    edited_content = path.read_bytes() + b"edit"
    path.write_bytes(edited_content)
    with pytest.raises(fsslab.InputError, match=path.name):
        project.run()
    assert path.read_bytes() == edited_content
    path.unlink()
    assert len(project.run()) == 4


def test_project_does_not_replace_foreign_labels(photos, tmp_path):
    project = LabelProject(photos, None, tmp_path)
    project.name("0.png", "cat")
    (tmp_path / "labels.csv").write_text("patient,diagnosis")
    with pytest.raises(fsslab.InputError, match=r"labels\.csv"):
        project.run()
    assert (tmp_path / "labels.csv").read_text() == "patient,diagnosis"


def test_project_deletes_stale_masks_unless_they_were_edited(project, photos):
    project.run()
    (photos / "1.png").write_bytes(b"corrupt")
    (photos / "2.png").unlink()
    (photos / "3.png").unlink()
    (project.out / "predicted/3_mask.png").write_bytes(b"retouched")
    project.run()
    assert {path.name for path in project.out.glob("predicted/**/*.*g")} == {"0_mask.png", "0.jpg", "3_mask.png"}


def test_project_without_a_manifest_archives_its_results(project):
    project.run()
    for path in list(project.out.rglob(MANIFEST_NAME)):
        path.unlink()
    (project.out / "predicted/1_mask.png").write_bytes(b"retouched")
    assert project.run()["error"].isna().all()
    (archived_path,) = project.out.glob("earlier-results-*/predicted/1_mask.png")
    assert archived_path.read_bytes() == b"retouched"


@pytest.mark.parametrize("file", ["0.PNG", "9.png", "elsewhere/0.png"])
def test_examples_must_be_project_images(project, photos, file):
    with pytest.raises(fsslab.InputError, match="is not an image in"):
        project.paint(file, ~MASK)
    with pytest.raises(fsslab.InputError, match="is not an image in"):
        LabelProject(photos, None).name(file, "cat")


def test_numeric_labels_are_stored_as_text(photos):
    project = LabelProject(photos, None)
    for file, label in zip(project.files, [0, np.int64(3), None, np.nan], strict=True):
        project.name(file, label)
    assert list(project.examples.values()) == ["0", "3"]


def test_stroke_keeps_an_external_edit_of_the_example(project):
    painter = Painter(project)
    painter.show(project.files[0])
    project.paint("0.png", ~MASK)
    painter.stroke([[0.9, 0.1]])
    assert np.array_equal(project.mask(project.files[0]), ~MASK)


@pytest.mark.parametrize(
    ("values", "foreground", "expected"),
    [
        ((0, 2, 255), None, (0, 2, 0)),
        ((0, 2, -1), None, (0, 2, 0)),
        ((0, 40, 40), None, (0, 40, 40)),
        ((0, 100, 200), None, (0, 100, 200)),
        ((1, 2, 2), None, (1, 2, 2)),
        ((0, 255, 0), None, (0, 1, 0)),
        ((0, 1, 2), 2, (0, 0, 1)),
        ((255, 0, 255), "black", (0, 1, 0)),
    ],
)
def test_paint_keeps_class_numbers_unless_foreground_selects_one(project, values, foreground, expected):
    regions = np.tile(np.arange(32) // 11, (32, 1))
    project.paint("1.png", np.array(values)[regions], foreground=foreground)
    assert np.array_equal(project.mask(project.files[1]), np.array(expected)[regions])


@pytest.mark.parametrize("values", [(0, 2, 0), (0, 1, 3)])
def test_paint_keeps_the_class_numbers_of_a_mask_file_that_fsslab_wrote(project, values):
    expected = np.array(values)[np.tile(np.arange(32) // 11, (32, 1))]
    project.paint("1.png", expected)
    project.paint("2.png", project.out / "painted/1.png.png")
    assert np.array_equal(project.mask(project.files[2]), expected)
