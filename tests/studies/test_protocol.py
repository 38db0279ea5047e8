"""The data, splits, learning rates and published values that studies use."""

import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fsslab
from fsslab import InputError, studies
from fsslab.studies.dfn import study as dfn_study
from fsslab.studies.dfn import transformer
from fsslab.studies.draft import Draft
from fsslab.studies.measurement import Measurement
from fsslab.viz.findings import plot_finding

PATTERNS = [
    ("VOC/JPEGImages/{}.jpg", "VOC/SegmentationClass/{}.png"),
    ("lung/CXR_png/CHNCXR_{}.png", "lung/masks/CHNCXR_{}_mask.png"),
    ("lung/CXR_png/MCUCXR_{}.png", "lung/masks/MCUCXR_{}.png"),
    ("isic/ISIC2018_Task1-2_Training_Input/{}.jpg", "isic/ISIC2018_Task1_Training_GroundTruth/{}_segmentation.png"),
    ("deepglobe/1/test/origin/{}.jpg", "deepglobe/1/test/groundtruth/{}.png"),
    *((f"fss/{label}/{{}}.jpg", f"fss/{label}/{{}}.png") for label in "abc"),
]


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    for patterns in PATTERNS:
        for index in range(1, 5):
            arrays = rng.integers(256, size=(8, 8, 3), dtype=np.uint8), np.tri(8, dtype=np.uint8)
            for pattern, array in zip(patterns, arrays, strict=True):
                path = tmp_path / pattern.format(index)
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(array).save(path)
    (tmp_path / "fss/test.txt").write_text("a\nb")
    monkeypatch.setenv("FSSLAB_DATA", str(tmp_path))
    return tmp_path


def test_benchmark_split_is_scored_and_source_is_excluded_from_mean(data_directory):
    assert len(studies.SegmentationStudy().available["lung"]) == 4
    episodes, _ = studies.draw_episodes(studies.load_domains([data_directory], "segmentation"), count=2)
    assert {entry.data.name: entry.data.split for entry in episodes}["lung"] == "shenzhen"
    grid = studies.run_benchmark({"copy": fsslab.segmenter("copy-mask")}, episodes, size=8, progress=False)
    summary = studies.summarise(grid).set_index("domain")
    assert summary.loc["voc", "episodes"] == 2 and summary.loc["mean", "episodes"] == 8
    assert studies.SegmentationStudy().groups(["voc", "isic", "lung"]) == {"mean": ["isic", "lung"]}


def test_paper_preset_scores_each_fss_query_once(data_directory):
    study = studies.SegmentationStudy("paper")
    dataset = study.available["fss"]
    queries = [episode.query[0] for index in range(study.replicates) for episode in study.episodes(dataset, index)]
    assert sorted(queries) == sorted(dataset.items()) and "1,200 episodes a domain (8 for fss)" in study.trained_scale()


def test_paper_preset_rejects_synthetic_and_missing_domains(data_directory):
    with pytest.raises(InputError, match="synthetic-scans"):
        studies.SegmentationStudy("paper").choose(["synthetic-scans"])
    (data_directory / "fss/test.txt").unlink()
    with pytest.raises(InputError, match="'test' split of fss"):
        studies.SegmentationStudy("paper")
    shutil.rmtree(data_directory / "isic")
    for create_study in studies.SegmentationStudy, studies.FirstLook:
        with pytest.raises(InputError, match="needs isic"):
            create_study("paper")
    assert studies.SegmentationStudy("paper", datasets=["lung"]).domains == ["lung"]


def test_paper_preset_uses_published_learning_rates(data_directory, monkeypatch):
    def create_method(name, lr=None, **options):
        return SimpleNamespace(lr=lr, steps=50, record={"notes": []}, fit=None, network=None, size=None)

    for module in dfn_study, transformer:
        monkeypatch.setattr(module, "train", lambda *arguments, **options: None)
        monkeypatch.setattr(module, "segmenter", create_method)
    study = studies.SegmentationStudy("paper")
    methods = study.patnet(), transformer._method(study, dfn_study.DFN, 0)
    rates = [[method.for_domain(name, {}).lr for name in study.domains] for method in methods]
    assert rates == [[5e-5, 1e-3, 1e-3, 5e-5], [1e-3, 5e-1, 5e-3, 5e-3]]


def test_data_directory_without_required_data_is_an_error(data_directory):
    shutil.rmtree(data_directory / "VOC")
    for create_study in studies.SegmentationStudy, studies.ClassificationStudy:
        with pytest.raises(InputError, match=r"FSSLAB_DATA=.* lacks"):
            create_study("laptop")


def test_datasets_with_equal_names_are_all_scored():
    datasets = [fsslab.load_dataset("synthetic-scans", seed=seed) for seed in (1, 2, 1)]
    study = studies.SegmentationStudy("smoke", datasets=datasets)
    assert study.domains == ["synthetic-scans", "synthetic-scans (2)"]
    item = datasets[1].items()[0]
    assert np.array_equal(study.targets[1].image(item), datasets[1].image(item))


@pytest.mark.parametrize(
    ("domains", "expected"),
    [
        (["isic"], [31.20]),
        (["isic", "lung"], [31.20, 51.88, 41.54]),
        (["fss", "deepglobe", "isic", "lung"], [77.53, 29.65, 31.20, 51.88, 47.57]),
        (["wounds"], []),
        (["isic", "wounds"], [31.20]),
    ],
)
def test_published_values_cover_the_scored_domains(data_directory, domains, expected):
    draft = Draft(studies.SegmentationStudy(), "title", "Table 6", [6])
    rows = draft.add("1-shot mIoU", {"HSNet": Measurement(pd.DataFrame(dict.fromkeys(domains, (1.0, 2.0))))})
    draft.claim("text", rows["HSNet"])
    finding = draft.finish("scale")
    assert finding.claims[0].published == (None if "wounds" in domains else pytest.approx(expected[-1]))
    panels = plot_finding(finding).subfigs[1].axes
    markers = [x for axes in panels for line in axes.lines if line.get_marker() == "D" for x in line.get_xdata()]
    assert markers == pytest.approx(expected)
