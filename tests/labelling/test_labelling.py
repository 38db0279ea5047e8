import io
import shutil
from datetime import datetime

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fsslab
from fsslab.labelling import LabelProject, MaskProject, leave_one_out, open_project, segment_files
from fsslab.segmentation.checkpoint import BUNDLED
from fsslab.viz.studio import Studio


def png(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def test_a_project_labels_its_folder_and_keeps_what_was_painted():
    project = open_project(preset="smoke")
    (project.folder / "broken.jpg").write_text("no picture")
    before = {file: file.read_bytes() for file in project.files}
    table = project.run()
    saved = pd.read_csv(project.out / "predicted/masks.csv")
    assert saved["source"].value_counts().to_dict() == {"model": 8, "example": 2} and "broken.jpg" in saved["error"][0]
    (hardest,) = project.least_certain(1)
    assert table.set_index("file")["certainty"].idxmin() == str(hardest) and project.overlay(hardest).exists()
    expected = fsslab.load_predictor(project.out / "predictor.safetensors").predict(hardest)
    assert np.array_equal(fsslab.data.read_mask(project.out / f"predicted/{hardest.stem}_mask.png"), expected)
    again = MaskProject(project.folder, project.method)
    assert len(again.examples) == 2 and before == {file: file.read_bytes() for file in again.files}


def test_the_painter_paints_at_the_images_own_size(tmp_path, shots):
    project = MaskProject(tmp_path / "new", fsslab.segmenter("copy-mask"))
    studio = Studio(project)
    uploads = {"../<b>.png": png(shots[0][0]), "notes.txt": b"", "cut.png": png(shots[0][1])[:99]}
    about = {"type": "", "size": 0, "last_modified": datetime.now()}
    studio.upload.value = [about | {"name": name, "content": content} for name, content in uploads.items()]
    assert "notes.txt" in studio.status.value and "cut.png" in studio.status.value
    (file,), painter = project.files, studio.editor
    painter.tool.value, painter.number.value = "Outline", 2
    painter.stroke([[0.25, 0.25], [0.75, 0.25], [0.75, 0.5], [0.25, 0.5]])
    expected = np.zeros((104, 136), np.uint8)
    expected[26:53, 34:103] = 2
    assert np.array_equal(project.examples[file], expected)
    painter.tool.value = "Eraser"
    painter.stroke([[0.5, 0.4]])
    assert project.examples[file][41, 68] == 0
    painter.undo.click()
    studio.run.click()
    assert np.array_equal(project.examples[file], expected)
    assert "&lt;b&gt;.png" in studio.view.value and "needs two examples" in studio.view.value
    with pytest.raises(fsslab.InputError, match="already has another"):
        project.add(file.name, png(shots[0][1]))


def test_naming_a_few_labels_the_rest():
    project = open_project(task="classification", preset="smoke")
    studio = Studio(project)
    studio.next.click()
    hardest = project.least_certain(1)[0]
    assert studio.image.value == hardest.name and "an accuracy of" in studio.view.value
    studio.editor.label.value = "=odd"
    studio.image.value = project.files[0].name
    studio.run.click()
    table = pd.read_csv(project.out / "labels.csv").set_index("file")
    assert table.loc[str(hardest), "label"] == "'=odd" and len(LabelProject(project.folder, None).examples) == 5


def test_leaving_one_out_never_shows_the_method_the_answer(shots):
    images, masks = shots
    trust = leave_one_out(fsslab.segmenter("copy-mask"), images[:2], masks[:2])
    assert trust.score == pytest.approx(100 * (masks[0] & masks[1]).sum() / (masks[0] | masks[1]).sum())


def test_a_perfect_few_examples_promise_little(task):
    images = [task[0][0], task[0][0] ^ 1, task[0][-1], task[0][-1] ^ 1, task[2][0]]
    trust = leave_one_out(fsslab.classifier("ncc"), images, ["a", "a", "b", "b", "alone"])
    assert len(trust.each) == 4 and trust.score == 100 and trust.interval[0] == pytest.approx(51, abs=0.1)


def test_outputs_replace_neither_each_other_nor_a_persons_mask(tmp_path, shots):
    for name in ("a.png", "a.jpg", "b.png"):
        Image.fromarray(shots[0][0]).save(tmp_path / name)
    predictor = fsslab.segmenter("copy-mask").fit(shots[0][:1], shots[1][:1])
    assert segment_files(predictor, tmp_path, tmp_path / "out")["mask"].nunique() == 3
    Image.fromarray(shots[1][0]).save(tmp_path / "b_mask.png")
    with pytest.raises(fsslab.InputError, match="exists already"):
        segment_files(predictor, tmp_path / "b.png", tmp_path)
    with pytest.raises(fsslab.InputError, match="one of the inputs"):
        segment_files(predictor, tmp_path, tmp_path, overwrite=True)


def test_a_saved_predictor_keeps_its_labels_and_knows_its_checkpoint(tmp_path, task, shots):
    file, labels = tmp_path / "saved.safetensors", [("a", 1), None, np.int64(7)]
    fsslab.classifier("ncc").fit(task[0][:3], labels).save(file)
    assert fsslab.load_predictor(file, device="cpu").predict(task[0][:3]) == labels
    checkpoint = shutil.copy(BUNDLED / "dfn.safetensors", tmp_path)
    options = {"checkpoint": checkpoint, "adapters": "zero", "steps": 0, "image_size": 64}
    fsslab.segmenter("dfn", **options).fit(shots[0][:1], shots[1][:1]).save(file)
    shutil.copy(BUNDLED / "hsnet.safetensors", checkpoint)
    with pytest.raises(fsslab.InputError, match="has changed since"):
        fsslab.load_predictor(file)
    with pytest.raises(fsslab.InputError, match="the format 'predictor' is needed"):
        fsslab.load_predictor(checkpoint)
