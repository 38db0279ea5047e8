import numpy as np
import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect

WAIT = {"timeout": 180_000}


def test_the_figure_follows_the_data_set_and_the_shots(lab):
    page = lab("05_dfn_ablations", preset="smoke")
    page.locator("table.prose").wait_for()
    panel = page.locator(".jp-Cell", has_text='explore("components")')
    figure, ours = panel.locator("img[alt=figure]"), panel.locator("table").first
    pictures = [figure.get_attribute("src")]
    expect(ours).to_contain_text("synthetic-aerial")

    panel.get_by_label("Data sets").select_option(label="synthetic-scans")
    expect(ours).not_to_contain_text("synthetic-aerial", **WAIT)
    pictures.append(figure.get_attribute("src"))

    panel.get_by_label("Shots").select_option(label="2")
    expect(ours).to_contain_text("2-shot mIoU", **WAIT)
    pictures.append(figure.get_attribute("src"))
    assert len(set(pictures)) == 3 and figure.evaluate("image => image.naturalWidth") > 500


def test_painting_a_mask_labels_an_uploaded_folder(lab, shots, tmp_path):
    files = [tmp_path / f"{i}.png" for i in range(3)]
    for file, image in zip(files, shots[0], strict=False):
        Image.fromarray(image).save(file)
    page, out = (
        lab("08_your_own_pictures", preset="smoke", folder=str(tmp_path / "new")),
        tmp_path / "new/fsslab-output",
    )
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Upload (0)").click()
    chooser.value.set_files(files)
    page.wait_for_function("document.querySelector('canvas.fsslab-brush')?.width === 136")

    box, (rows, columns) = page.locator("canvas.fsslab-brush").bounding_box(), np.nonzero(shots[1][0])
    y, left, right = rows.mean(), *np.percentile(columns, [20, 80])
    scale = box["width"] / 136
    page.mouse.move(box["x"] + left * scale, box["y"] + y * scale)
    page.mouse.down()
    page.mouse.move(box["x"] + right * scale, box["y"] + y * scale, steps=5)
    page.mouse.up()
    page.get_by_role("button", name="Label the rest").click()
    page.get_by_text("Labelled 3 images").wait_for()

    painted = np.argwhere(np.asarray(Image.open(out / "painted/0.png.png")))
    assert painted.mean(0) == pytest.approx([y, (left + right) / 2], abs=2)
    table = pd.read_csv(out / "predicted/masks.csv")
    assert (
        table["source"].tolist() == ["example", "model", "model"] and len(list(out.glob("predicted/overlays/*"))) == 3
    )
    page.get_by_role("button", name="Least certain next").click()
    expect(page.get_by_label("Image", exact=True)).to_have_value(f"{table['certainty'].idxmin()}.png", **WAIT)
