import base64
import io
import re
from dataclasses import replace

import pandas as pd
import pytest

import fsslab
from fsslab import studies
from fsslab.data.tables import csv_text
from fsslab.viz import tables
from fsslab.viz.browser import EpisodeBrowser, FeatureBrowser
from fsslab.viz.figures import write_claims, write_figures
from fsslab.viz.workbook import Workbook


@pytest.fixture(scope="module")
def study():
    return studies.SegmentationStudy("smoke", progress=False)


def test_the_browser_follows_its_controls(lesions):
    scans = fsslab.load_dataset("synthetic-scans")
    scans.classes = {"lobes": scans.classes["lobes"][:4]}
    browser = EpisodeBrowser({r"$\copy$": fsslab.segmenter("copy-mask")}, [lesions, scans], size=64)
    pictures = [browser.view.value]
    for control, value in ((browser.dataset, 1), (browser.shots, 3), (browser.episode, 1)):
        control.value = value
        pictures.append(browser.view.value)
    assert len(set(pictures)) == 4
    browser.shots.value = 5
    assert "has 4 images" in browser.status.value and not browser.shots.disabled and not browser.view.value


def test_the_browser_sorts_by_the_worst(lesions):
    method = fsslab.segmenter("copy-mask")
    worst = int(fsslab.evaluate(method, lesions.episodes(1, 12), size=64).table["iou"].idxmin())
    browser = EpisodeBrowser({"copy": method}, [lesions], size=64)
    browser.order.value = "copy"
    shown = browser.view.value
    browser.order.value, browser.episode.value = "", worst
    assert worst and browser.view.value == shown


def test_the_feature_browser_follows_its_controls(lesions):
    browser = FeatureBrowser(fsslab.segmenter("dfn", image_size=96), [lesions])
    pictures = {browser.view.value}
    for control, value in ((browser.episode, 1), (browser.stage, 2), (browser.across, 1.0)):
        control.value = value
        pictures.add(browser.view.value)
    assert len(pictures) == 4


def test_an_explorer_exports_what_it_shows(study):
    book = Workbook(study)
    explorer = book.explore("components")
    explorer.datasets.value = ["synthetic-scans"]
    csv, latex = (base64.b64decode(text).decode() for text in re.findall('plain;base64,([^"]+)', explorer.view.value))
    table = pd.read_csv(io.StringIO(csv))
    assert set(table[table["origin"] != "published"]["domain"]) == {"synthetic-scans"}
    assert 61.98 in set(table[table["origin"] == "published"]["value"])
    assert r"resnet18.a1\_in1k" in latex and "61.98" in latex and latex.isascii()
    claim = explorer.finding.claims[0]
    assert tables.effect_text(claim.effect.value, claim.effect.margin) in book.verdicts().data
    explorer.datasets.value = []
    assert "No data set is chosen" in explorer.status.value


def test_a_stored_answer_is_not_drawn_again(study, monkeypatch):
    page = Workbook(study).explore("components").view.value
    monkeypatch.setattr("fsslab.viz.workbook.plot_finding", None)
    assert Workbook(study).explore("components").view.value == page


def test_a_data_sets_name_stays_text(study):
    data = fsslab.load_dataset("synthetic-scans")
    finding = studies.run("components", study.choose([data]))
    finding = replace(finding, table=finding.table.assign(domain=r"=<b>$\input{x}$"))
    assert "'=<b>" in csv_text(tables.both(finding)) and r"\input" not in tables.latex(finding)
    explorer = Workbook(study).explore("components")
    explorer._findings[("synthetic-scans",), 1] = finding
    explorer.datasets.value = ["synthetic-scans"]
    assert "=&lt;b&gt;" in explorer.view.value and "=<b>" not in explorer.view.value


def test_figures_and_their_page(tmp_path):
    write_figures(["decoupling", "surfaces"], tmp_path / "figures", {"preset": "smoke", "seeds": 1, "count": 2})
    write_claims(tmp_path / "figures", tmp_path / "docs" / "findings.md")
    page = (tmp_path / "docs" / "findings.md").read_text()
    assert "Of 3 claims" in page and "(../figures/surfaces.png)" in page and "synthetic data" in page
    assert (tmp_path / "figures" / "decoupling.pdf").read_bytes().startswith(b"%PDF")
