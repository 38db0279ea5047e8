"""An exact duplicate is never both support and query."""

from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import fsslab
from fsslab.data import Item, load_episodes
from fsslab.labelling import leave_one_out


def create_image(seed):
    return np.random.default_rng(seed).integers(256, size=(16, 16, 3), dtype=np.uint8)


def write_segmentation_dataset(root, seeds, suffixes=(".png", ".bmp")):
    for name in ("images", "masks"):
        (root / name).mkdir()
    for index, seed in enumerate(seeds):
        Image.fromarray(create_image(seed)).save(root / f"images/{index}{suffixes[index % 2]}", comment=str(index))
        Image.fromarray(np.tri(16, dtype=bool)).save(root / f"masks/{index}.png")
    return fsslab.load_dataset(root)


def assert_disjoint_images(dataset, support, query):
    assert {dataset.image(item).tobytes() for item in support}.isdisjoint(dataset.image(i).tobytes() for i in query)


@pytest.mark.parametrize("suffixes", [(".png", ".bmp"), (".jpg", ".jpg")])
def test_segmentation_supports_exclude_duplicates_of_query(tmp_path, suffixes):
    dataset = write_segmentation_dataset(tmp_path, [0, 0, 1, 1, 2], suffixes)
    for episode in dataset.episodes(3, 20):
        assert len(episode.support) == 3
        assert_disjoint_images(dataset, episode.support, episode.query)
        assert_disjoint_images(dataset, dataset.supports(episode.query[0], 3, np.random.default_rng(0)), episode.query)
    with pytest.raises(fsslab.InputError, match=r"exact duplicates, such as images/0.*shots=4"):
        dataset.episodes(4)


def test_supports_without_duplicates_are_a_prefix_of_the_permutation(tmp_path):
    dataset = write_segmentation_dataset(tmp_path, range(6))
    query, *others = dataset.items()
    expected = tuple(others[index] for index in np.random.default_rng(5).permutation(5)[:3])
    assert dataset.supports(query, 3, np.random.default_rng(5)) == expected


def test_sampling_does_not_change_the_stamp(tmp_path):
    dataset = write_segmentation_dataset(tmp_path, range(3))
    expected = dataset.stamp
    dataset.episodes(1, 3)
    assert dataset.stamp == expected


def test_episode_table_with_duplicate_support_is_rejected(tmp_path):
    dataset = write_segmentation_dataset(tmp_path, [0, 0, 1])
    (tmp_path / "episodes.csv").write_text("class,query,supports\nobject,images/0.png,images/1.bmp")
    with pytest.raises(fsslab.InputError, match=r"images/1\.bmp is an exact duplicate"):
        load_episodes(tmp_path / "episodes.csv", dataset)


@pytest.mark.parametrize("options", [{}, {"queries": 2}, {"queries": 2, "group": lambda name: int(name) // 3}])
def test_classification_episodes_separate_duplicates_within_and_across_classes(options):
    seeds = {"a": [0, 0, 1, 1, 2, 2, 3, 3, 4], "b": [4, 5, 5, 6, 7, 8, 9, 10, 11]}
    dataset = fsslab.load_dataset([(create_image(seed), label) for label in seeds for seed in seeds[label]])
    for episode in dataset.episodes(shots=2, ways=2, count=30, **options):
        assert sorted(item.label for item in episode.support) == list("aabb")
        assert 2 * sum(item.label == "a" for item in episode.query) == len(episode.query) >= 4
        assert_disjoint_images(dataset, episode.support, episode.query)


def test_unreadable_image_raises_only_when_loaded(tmp_path):
    dataset = write_segmentation_dataset(tmp_path, range(3))
    (tmp_path / "images/0.png").write_bytes(b"corrupt")
    assert len(dataset.episodes(2, 3)) == 3
    with pytest.raises(fsslab.InputError, match=r"0\.png"):
        dataset.load(Item("object", "images/0.png"))


def test_leave_one_out_excludes_duplicates_of_query():
    def fit(images, labels):
        memory = {image.tobytes(): label for image, label in zip(images, labels, strict=True)}
        return SimpleNamespace(predict=lambda queries: [memory.get(query.tobytes()) for query in queries])

    images = [create_image(seed) for seed in (0, 0, 1, 1, 2, 2)]
    result = leave_one_out(SimpleNamespace(task="classification", fit=fit), images, list("aaaabb"))
    assert result.score == 0 and list(result.each.index) == ["example 0", "example 2"]


def test_classification_placeholder_is_sampled_and_marked():
    pairs = [(create_image(index % 2), index % 2) for index in range(8)]
    episodes = fsslab.load_dataset(pairs).episodes(shots=1, ways=2, queries=3, count=1)
    assert len(episodes[0].query) == 6
    assert episodes.settings["placeholder"]
    with pytest.raises(fsslab.InputError, match="exact duplicates"):
        fsslab.load_dataset([*pairs, (create_image(2), 0)]).episodes(shots=1, ways=2, queries=3, count=1)


def test_results_on_a_segmentation_placeholder_say_so(tmp_path):
    episodes = write_segmentation_dataset(tmp_path, [0, 0, 0]).episodes(1, 2)
    results = fsslab.evaluate(fsslab.segmenter("copy-mask"), episodes, size=None)
    assert any("queries equal supports" in note for note in results.notes)
