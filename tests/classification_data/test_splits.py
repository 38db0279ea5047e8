import json

import pytest

from fsslab.data.classification import find_loader
from fsslab.data.classification.splits import read_splits
from fsslab.data.dataset import Item
from fsslab.errors import InputError
from tests.classification_data import layouts
from tests.classification_data.layouts import class_folders, write


def published(sample, name):
    stored = json.loads((sample / "splits" / f"{name}.json").read_text())
    return {split.replace("valid", "val"): set(labels) for split, labels in stored.items() if labels}


def splits_of(data):
    return {split: set(classes) for split, classes in data.splits.items()}


@pytest.mark.parametrize("name", ["aircraft", "cu_birds", "dtd", "quickdraw", "fungi"])
def test_the_rule_gives_the_published_splits(load, sample, tmp_path, name):
    expected = published(sample, name)
    getattr(layouts, name)(tmp_path / name, sorted(set().union(*expected.values()), reverse=True))
    assert splits_of(load(tmp_path / name)) == expected


def test_the_rule_gives_the_published_flowers(load, sample, tmp_path):
    layouts.vgg_flower(tmp_path, range(102, 0, -1))
    expected = {split: {name[:3] for name in own} for split, own in published(sample, "vgg_flower").items()}
    assert splits_of(load(tmp_path)) == expected
    listed = load(tmp_path, splits=sample / "splits")
    assert splits_of(listed) == expected
    assert not any("published" in note for note in listed.off_protocol)


def test_the_rule_follows_the_order_of_cocos_table(load, sample, tmp_path):
    from torchvision.models._meta import _COCO_CATEGORIES

    layouts.mscoco(tmp_path, [name for name in _COCO_CATEGORIES[1:] if name != "N/A"])
    assert splits_of(load(tmp_path)) == published(sample, "mscoco")


def test_the_rule_sees_through_folder_spellings(load, sample, tmp_path):
    expected = {k: {name.replace("/", "_") for name in own} for k, own in published(sample, "aircraft").items()}
    root = class_folders(tmp_path / "aircraft", dict.fromkeys(set().union(*expected.values()), 1))
    assert splits_of(load(root)) == splits_of(load(root, splits=sample / "splits")) == expected


def test_omniglots_folders_give_the_published_splits(load, sample, tmp_path):
    expected = {k: {c for c in own if c.endswith("01")} for k, own in published(sample, "omniglot").items()}
    parts = {"train": "images_background", "val": "images_background", "test": "images_evaluation"}
    layouts.omniglot(tmp_path, [f"{parts[split]}/{label}" for split in parts for label in expected[split]])
    assert splits_of(load(tmp_path)) == expected


def test_wordnet_gives_the_published_splits_and_nodes(load, sample, tmp_path):
    hierarchy = sample / "ilsvrc_2012_hierarchy.json"
    edges = [("n00001740", "n02075296"), ("n00001740", "n03183080")]
    for nodes in json.loads(hierarchy.read_text()).values():
        for node in nodes:
            for child in node["children_ids"]:
                link = f"{node['wn_id']}-{child}"  # WordNet has chains, which must collapse
                edges += [(node["wn_id"], link), (link, child)]
    layouts.ilsvrc_2012(tmp_path, edges)
    derived = load(tmp_path)
    assert splits_of(derived) == published(sample, "ilsvrc_2012")
    assert derived.hierarchy == load(tmp_path, splits=sample).hierarchy
    assert len(derived.hierarchy.families) == 391


def test_a_subset_gets_no_generated_splits(load, tmp_path):
    layouts.dtd(tmp_path)
    with pytest.raises(InputError, match=r"no split file.*dtd_splits\.json"):
        load(tmp_path).narrow("test")


def test_imagenet_says_when_it_has_no_hierarchy(load, tmp_path):
    data = load(class_folders(tmp_path / "ilsvrc_2012", {"n01440764": 1, "n02085620": 1}))
    assert any("no hierarchy" in note for note in data.off_protocol)


@pytest.mark.parametrize("place", ["dtd/dtd.json", "dtd/splits/dtd_splits.json", "splits/dtd.json"])
def test_a_split_file_is_found_in_or_beside_the_folder(load, tmp_path, place):
    root = class_folders(tmp_path / "dtd", {"a_b": 1, "c": 1, "d": 1})
    write(tmp_path / place, json.dumps({"train": ["a/b", "absent"], "valid": ["c?"], "test": []}))
    data = load(root)
    assert splits_of(data) == {"train": {"a_b"}, "val": {"c"}}
    assert data.left_out == {}
    assert "'d', are in no split" in data.off_protocol[-1]


def test_other_splits_than_the_published_are_noted(load, tmp_path):
    layouts.mnist(tmp_path)
    data = load(tmp_path, splits=write(tmp_path / "mine.json", '{"train": [7], "test": [2]}'))
    assert splits_of(data) == {"train": {"7"}, "test": {"2"}}
    assert "mine.json are not the published" in data.off_protocol[-1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[]", "Cannot read"),
        ('{"train": "a"}', "not a split file"),
        ('{"train": ["a"], "test": ["a"]}', "both train and test"),
        ('{"train": ["z"]}', "none of the classes"),
    ],
)
def test_bad_split_files(load, tmp_path, text, message):
    root = class_folders(tmp_path / "own", {"a": 1, "b": 1})
    with pytest.raises(InputError, match=message):
        load(root, splits=write(tmp_path / "mine.json", text))
    with pytest.raises(InputError, match="nothing at"):
        load(root, splits=tmp_path / "absent")


@pytest.mark.parametrize(
    ("name", "sizes"),
    {
        "ilsvrc_2012": [37, 8, 15],
        "omniglot": [162, 31, 97],
        "cu_birds": [15, 0, 5],
        "quickdraw": [36, 12, 12],
        "vgg_flower": [39, 10, 11],
        "traffic_sign": [0, 0, 43],
        "mscoco": [0, 20, 28],
        "cifar100": [0, 0, 60],
    }.items(),
)
def test_the_real_sample(load, sample, name, sizes):
    data = load(sample / name)
    assert [len(data.splits.get(split, ())) for split in ("train", "val", "test")] == sizes
    episodes = data.narrow("test").episodes(count=5)
    assert episodes.settings["hierarchy"] == {"omniglot": "alphabet", "ilsvrc_2012": "wordnet"}.get(name)


def test_the_real_sample_is_no_data_set_itself(sample):
    assert find_loader(sample) is None


def test_omniglot_as_class_folders_is_inverted(load, sample):
    data = load(sample / "omniglot")
    assert data.image(Item("Greek/character01", data.classes["Greek/character01"][0])).mean() < 50


def test_dtds_three_test_classes_are_named(load, sample):
    with pytest.raises(InputError, match=r"dtd \(test split\) has 3 classes \(banded with 60 images.*needs 5"):
        load(sample / "dtd").narrow("test").episodes()


def test_a_listed_class_is_found_however_it_was_typed(tmp_path):
    (tmp_path / "a.json").write_text('{"train": ["Cat "], "test": ["do\\u0308g"]}', encoding="utf-8-sig")
    found = read_splits(tmp_path / "a.json", ["cat", "dög"], numbered=False)
    assert found == {"train": ["cat"], "val": [], "test": ["dög"]}
