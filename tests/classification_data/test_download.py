import inspect
import json
import shutil
from pathlib import Path
from urllib.error import URLError

import pytest
from torchvision import datasets

from fsslab.data.classification import DOMAINS
from fsslab.data.download import NAMES, download
from fsslab.errors import InputError
from tests.classification_data import layouts

UNPACKED = {
    "Omniglot": (layouts.omniglot, "omniglot-py"),
    "FGVCAircraft": (layouts.aircraft, "fgvc-aircraft-2013b"),
    "DTD": (layouts.dtd, "dtd/dtd"),
    "Flowers102": (layouts.vgg_flower, "flowers-102"),
    "MNIST": (layouts.mnist, "MNIST/raw"),
    "CIFAR10": (layouts.cifar10, "cifar-10-batches-py"),
    "CIFAR100": (layouts.cifar100, "cifar-100-python"),
    "VOCSegmentation": (Path.mkdir, "VOCdevkit"),
}
TEST_CLASSES = ["F/A-18", "001.name", "banded", "cat", "0000.name", "person"]
SPECIFICATION = {"split_subgraphs": {"TEST": [{"wn_id": "n02666196", "children_ids": []}]}}


@pytest.fixture(autouse=True)
def addresses(monkeypatch, tmp_path):
    """Stands in for every downloader, and lists the addresses that were asked for."""
    asked = []

    def stand_in(kind):
        signature, (build, top) = inspect.signature(getattr(datasets, kind)), UNPACKED[kind]

        def unpack(root, **options):
            assert signature.bind(root, **options).arguments["download"]
            build(Path(root) / top)

        return unpack

    def download_url(address, root, filename):
        asked.append(address)
        if address.endswith(".zip"):
            layouts.traffic_sign(tmp_path / "archive" / "GTSRB")
            shutil.make_archive(root / filename.removesuffix(".zip"), "zip", tmp_path / "archive")
        else:
            layouts.write(root / filename, json.dumps(SPECIFICATION if "spec" in address else {"test": TEST_CLASSES}))

    for kind in UNPACKED:
        monkeypatch.setattr(datasets, kind, stand_in(kind))
    monkeypatch.setattr(datasets.utils, "download_url", download_url)
    return asked


@pytest.mark.parametrize("name", DOMAINS)
def test_a_download_loads_with_its_splits(load, tmp_path, name):
    message = download(name, tmp_path)
    assert str(tmp_path / name) in message
    assert ("no downloader" in message) == (name in ("ilsvrc_2012", "cu_birds", "quickdraw", "fungi", "mscoco"))
    if "no downloader" in message:
        getattr(layouts, name)(tmp_path / "by_hand")
        shutil.copytree(tmp_path / "by_hand", tmp_path / name, dirs_exist_ok=True)
    data = load(tmp_path / name)
    assert data.name == name and data.narrow("test").classes


def test_segmentation_lists_land_where_their_loaders_look(tmp_path, addresses):
    messages = {name: download(name, tmp_path) for name in NAMES if name not in DOMAINS}
    assert list(messages) == ["voc", "fss", "deepglobe", "isic", "lung"]
    files = {file.relative_to(tmp_path).as_posix() for file in tmp_path.rglob("*.*")}
    assert files == {"isic/class_id.csv", *(f"fss/splits/{part}.txt" for part in ("trn", "val", "test"))}
    assert (tmp_path / "voc/VOCdevkit").is_dir() and "https://www.kaggle.com" in messages["lung"]
    download("fss", tmp_path)
    assert len(addresses) == 4


def test_a_failure_is_one_error_and_leaves_no_partial_list(tmp_path, monkeypatch):
    def interrupted(address, root, filename):
        layouts.write(root / filename, "half")
        raise URLError("no route")

    monkeypatch.setattr(datasets.utils, "download_url", interrupted)
    with pytest.raises(InputError, match=r"Could not download isic.*no route"):
        download("isic", tmp_path)
    assert not list((tmp_path / "isic").iterdir())


def test_an_unknown_name_gets_the_list(tmp_path):
    with pytest.raises(InputError, match="cu_birds"):
        download("birds", tmp_path)


@pytest.mark.parametrize("name", ["traffic_sign", "voc"])
def test_repeated_download_restores_missing_files_and_keeps_edited_ones(tmp_path, name):
    directory = tmp_path / name
    if name == "voc":
        for file_name in ("a.png", "b.png"):
            layouts.write(directory / "VOCdevkit/VOC2012" / file_name, "original")
        shutil.make_archive(directory / "VOCtrainval_11-May-2012", "tar", directory, "VOCdevkit")
    download(name, tmp_path)
    edited_path, deleted_path, *_ = directory.glob("*/**/*.p[np][gm]")
    edited_path.write_text("edited")
    deleted_path.unlink()
    download(name, tmp_path)
    assert edited_path.read_text() == "edited"
    assert deleted_path.exists()
