"""Each benchmark, as a few tiny files in its real layout."""

import pickle

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

import fsslab
from fsslab import InputError
from fsslab.data import Item

HALF = np.arange(64).reshape(8, 8) < 32
URBAN, WATER = (0, 255, 255), (0, 0, 255)


def write(path, values=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if values is None:
        values = np.random.default_rng(list(bytes(path))).integers(256, size=(8, 8, 3), dtype=np.uint8)
    Image.fromarray(values.astype(np.uint8) * (255 if values.dtype == bool else 1)).save(path)


@pytest.fixture
def voc(tmp_path):
    root = tmp_path / "VOCdevkit/VOC2012"
    for name, number in {"a": 1, "b": 1, "c": 6, "d": 1, "e": 6, "unlabelled": None}.items():
        write(root / f"JPEGImages/{name}.jpg")
        if number:
            indices = (HALF * number).astype(np.uint8)
            indices[0] = 255
            mask = Image.fromarray(indices)
            mask.putpalette(np.random.default_rng(0).integers(256, size=768).tolist())
            (root / "SegmentationClass").mkdir(exist_ok=True)
            mask.save(root / f"SegmentationClass/{name}.png")
    (root / "ImageSets/Segmentation").mkdir(parents=True)
    (root / "ImageSets/Segmentation/val.txt").write_text("d\ne\n")
    return root


def test_voc_splits_folds_and_void(voc, tmp_path):
    data = fsslab.load_dataset(tmp_path)
    assert len(data) == 5 and data.counts == {"aeroplane": 3, "bus": 2}
    assert data.left_out == {"image without a mask": ["unlabelled"]} and "SDS" in data.off_protocol[0]
    assert data.mask(Item("bus", "c"))[:, 0].tolist() == [255, 1, 1, 1, 0, 0, 0, 0]
    assert fsslab.load_dataset(voc, split="train").classes == {"aeroplane": ["a", "b"], "bus": ["c"]}
    assert fsslab.load_dataset(voc, split="train", fold=0).classes == {"bus": ["c"]}
    assert fsslab.load_dataset(voc, split="val", fold=0).classes == {"aeroplane": ["d"]}


@pytest.mark.parametrize("text", ['"d"\r\n"e"\r\n', "\ufeffname;note\nd;\nE.jpg;seen twice\n", "d\t1\n\n e \n"])
def test_a_split_list_as_a_spreadsheet_saves_it(voc, text):
    (voc / "ImageSets/Segmentation/val.txt").write_text(text, encoding="utf-8")
    assert fsslab.load_dataset(voc, split="val").classes == {"aeroplane": ["d"], "bus": ["e"]}
    (voc / "ImageSets/Segmentation/val.txt").write_text(text, encoding="utf-16")
    with pytest.raises(InputError, match=r"val\.txt is not UTF-8"):
        fsslab.load_dataset(voc)


@pytest.mark.parametrize("form", ["download", "converted"])
def test_voc_with_sds(voc, tmp_path, form):
    if form == "converted":
        write(voc / "SegmentationClassAug/unlabelled.png", HALF * 20)
    else:
        (folder := tmp_path / "benchmark_RELEASE/dataset/cls").mkdir(parents=True)
        savemat(folder / "unlabelled.mat", {"GTcls": {"Segmentation": (HALF * 20).astype(np.uint8)}})
    data = fsslab.load_dataset(voc, split="train")
    assert np.array_equal(data.mask(Item("tvmonitor", "unlabelled")), HALF) and not data.off_protocol
    assert len(fsslab.load_dataset(voc, sds=False)) == 5


def test_an_edited_mask_is_read_again(voc):
    assert "cat" not in fsslab.load_dataset(voc).classes
    write(voc / "SegmentationClass/a.png", HALF * 8)
    assert fsslab.load_dataset(voc).classes["cat"] == ["a"]


def test_fss_with_and_without_its_lists(tmp_path):
    root = tmp_path / "download/fewshot_data/fewshot_data"
    for label in ("abacus", "bus", "cup"):
        for number in (1, 2, 10):
            write(root / label / f"{number}.jpg")
            write(root / label / f"{number}.png", HALF)
    data = fsslab.load_dataset(tmp_path / "download")
    assert len(data) == 9 and "github.com/slei109/PATNet" in data.off_protocol[0]
    assert sorted(episode.query[0] for episode in data.episodes()) == sorted(data.items())
    with pytest.raises(InputError, match="PATNet"):
        fsslab.load_dataset(root, split="test")
    (lists := tmp_path / "lists").mkdir()
    (lists / "test.txt").write_bytes(b"\xef\xbb\xbfbus\r\ncup\r\n\r\n")
    test = fsslab.load_dataset(root, split="test", splits=lists)
    assert test.record["classes"] == ["bus", "cup"] and test.record["split"] == "test"
    lists.rename(tmp_path / "download/splits")
    assert len(fsslab.load_dataset(tmp_path / "download", split="test")) == 6


def test_the_defects_of_the_fss_download(tmp_path):
    for number, mask in enumerate([HALF, HALF.repeat(2, axis=0), np.arange(256).reshape(16, 16), HALF & ~HALF], 1):
        write(tmp_path / f"falcon/{number}.jpg")
        write(tmp_path / f"falcon/{number}.png", mask)
    write(tmp_path / "falcon/1.jpeg")
    data = fsslab.load_dataset(tmp_path)
    assert data.left_out == {"mask that is empty, or no mask": ["falcon/3", "falcon/4"]}
    assert np.array_equal(data.load(Item("falcon", "falcon/2"))[1], HALF)


def test_deepglobe_tiling_and_its_threshold(tmp_path):
    mask = np.tile(np.array(URBAN, np.uint8), (2448, 2448, 1))
    for column, share in enumerate((0.047, 0.049)):
        rows, columns = np.divmod(np.arange(round(share * 408**2)), 408)
        mask[408 + rows, 408 * column + columns] = WATER
    mask[816:900, :408] = 0
    write(tmp_path / "train/7_mask.png", mask)
    write(tmp_path / "train/7_sat.jpg", mask)
    write(tmp_path / "valid/8_sat.jpg")
    data = fsslab.load_dataset(tmp_path)
    assert data.classes == {"urban": ["7_r1_c1", "7_r2_c0"], "water": ["7_r1_c1"]}
    assert len(data) + sum(map(len, data.left_out.values())) == 36
    image, water = data.load(Item("water", "7_r1_c1"))
    assert image.shape == (408, 408, 3) and water.sum() == round(0.049 * 408**2)


def test_deepglobe_as_patnet_leaves_it(tmp_path):
    for number in (1, 5):
        write(tmp_path / f"{number}/test/origin/7_sat_01.jpg")
        write(tmp_path / f"{number}/test/groundtruth/7_mask_01.png", HALF)
    data = fsslab.load_dataset(tmp_path)
    assert len(data) == 1 and data.counts == {"agriculture": 1, "water": 1}


@pytest.fixture
def isic(tmp_path):
    for number in range(3):
        write(tmp_path / f"ISIC2018_Task1-2_Training_Input/ISIC_{number}.jpg")
        write(tmp_path / f"ISIC2018_Task1_Training_GroundTruth/ISIC_{number}_segmentation.png", HALF)
    return tmp_path


@pytest.mark.parametrize(
    "table",
    [
        "ID,Class\nISIC_0,nevus\nISIC_1,melanoma\n",
        '\ufeffLesions\r\n\r\nclass;id\r\n"Nevus";ISIC_0\r\n;\r\nmelanoma; ISIC_1',
    ],
)
def test_isic_with_its_table(isic, table):
    (isic / "class_id.csv").write_text(table, encoding="utf-8")
    data = fsslab.load_dataset(isic)
    assert data.classes == {"melanoma": ["ISIC_1"], "nevus": ["ISIC_0"]} and data.left_out == {"no class": ["ISIC_2"]}
    assert not any("class table" in note for note in data.off_protocol)


def test_isic_without_a_table_is_marked_in_results(isic):
    results = fsslab.evaluate(fsslab.segmenter("copy-mask"), fsslab.load_dataset(isic).episodes(1, 2))
    assert results.score == 100 and "class_id.csv" in results.notes[0] and "Off protocol" in repr(results)


def test_isic_in_patnets_folders(isic):
    images = isic / "ISIC2018_Task1-2_Training_Input"
    for number in range(3):
        (images / str(number + 1)).mkdir()
        (images / f"ISIC_{number}.jpg").rename(images / f"{number + 1}/ISIC_{number}.jpg")
    assert fsslab.load_dataset(isic).counts == {"1": 1, "2": 1, "3": 1}


def test_lungs_of_both_hospitals(tmp_path):
    root = tmp_path / "Lung Segmentation"
    for name in ("CHNCXR_1_0", "CHNCXR_2_0", "MCUCXR_1_0", "._MCUCXR_1_0"):
        write(root / f"CXR_png/{name}.png")
    for name in ("CHNCXR_1_0_mask", "MCUCXR_1_0"):
        write(root / f"masks/{name}.png", HALF)
    data = pickle.loads(pickle.dumps(fsslab.load_dataset(tmp_path)))
    assert len(data) == 2 and len(data.narrow("shenzhen")) == 1 and "566" in repr(data)
    assert data.left_out == {"image without a mask": ["CHNCXR_2_0"]}


def test_wrong_folders_are_named(isic, tmp_path_factory):
    empty = tmp_path_factory.mktemp("empty")
    for source, options, message in [
        (empty, {}, "no layout"),
        (empty / "absent", {}, "no folder .*absent"),
        (isic, {"fold": 1}, "Unknown option 'fold'"),
        (isic, {"class_table": empty / "absent.csv"}, "absent.csv"),
    ]:
        with pytest.raises(InputError, match=message):
            fsslab.load_dataset(source, **options)


def test_a_mask_of_another_shape_is_named(isic):
    write(isic / "ISIC2018_Task1_Training_GroundTruth/ISIC_1_segmentation.png", HALF[:4])
    with pytest.raises(InputError, match=r"ISIC_1 .*4×8"):
        fsslab.load_dataset(isic).load(Item("lesion", "ISIC_1"))


@pytest.mark.parametrize(
    ("folder", "size", "classes"),
    [("VOC2012", 632, 20), ("FSS-1000", 90, 9), ("Deepglobe", 87, 6), ("ISIC", 144, 3), ("LungSegmentation", 120, 1)],
)
def test_the_real_samples(shared, monkeypatch, folder, size, classes):
    monkeypatch.setenv("FSSLAB_DATA", str(shared / "data/segmentation"))
    data = fsslab.load_dataset(folder)
    assert (len(data), len(data.classes)) == (size, classes)
