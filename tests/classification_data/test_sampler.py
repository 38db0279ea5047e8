import math
import os
import pickle
import random
import subprocess
import sys
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from scipy import stats

from fsslab.data.classification import ClassificationDataset
from fsslab.data.classification.names import Names, Numbers
from fsslab.data.classification.sampler import Hierarchy
from fsslab.data.classification.sources import Files
from fsslab.data.episodes import load_episodes
from fsslab.errors import InputError
from fsslab.storage.hashing import digest
from tests.classification_data import layouts

ALIKE = 0.001
"""The p-value above which two distributions pass as the same. All seeds are fixed."""


def toy(counts, hierarchy=None):
    classes = {f"c{n}": Numbers(count) for n, count in enumerate(counts)}
    return ClassificationDataset("toy", classes, Files({}), hierarchy=hierarchy, synthetic=True)


def family(start, stop):
    return [f"c{n}" for n in range(start, stop)]


def per_class(items):
    return Counter(item.label for item in items)


def formula_shots(images, rng):
    queries = min(10, *(n // 2 for n in images))
    beta = rng.random()
    total = min(500, sum(math.floor(beta * min(100, n - queries) + 1) for n in images))
    weights = [n * 2 ** rng.uniform(-1, 1) for n in images]
    shares = [math.floor(weight / sum(weights) * (total - len(images))) + 1 for weight in weights]
    return [min(share, n - queries) for share, n in zip(shares, images, strict=True)]


@pytest.mark.parametrize("classes", [9, 70])
def test_ways_and_classes_are_uniform(classes):
    drawn = [per_class(episode.query) for episode in toy([2] * classes).episodes(count=700)]
    ways = Counter(map(len, drawn))
    assert set(ways) == set(range(5, min(50, classes) + 1))
    assert stats.chisquare(list(ways.values())).pvalue > ALIKE
    uses = sum(drawn, Counter())
    assert len(uses) == classes and stats.chisquare(list(uses.values())).pvalue > ALIKE


@pytest.mark.parametrize("images", [[7, 20, 45, 130, 400], [150] * 8])
def test_shots_follow_the_formulas(images):
    labels = family(0, len(images))
    episodes = toy(images, Hierarchy("wordnet", [labels])).episodes(count=1000)
    drawn = np.array([[shots[label] for label in labels] for shots in (per_class(e.support) for e in episodes)])
    rng = random.Random(0)
    expected = np.array([formula_shots(images, rng) for _ in range(4000)])
    for view in lambda x: x.sum(1), lambda x: x[:, 1], lambda x: x[:, -1], lambda x: x[:, -1] / x[:, -2]:
        assert stats.ks_2samp(view(drawn), view(expected), method="asymp").pvalue > ALIKE
    assert drawn.min() == 1 and drawn.sum(1).max() <= 500
    for episode in episodes[:100]:
        assert set(per_class(episode.query).values()) == {min(10, min(images) // 2)}
        assert len({*episode.support, *episode.query}) == len(episode.support) + len(episode.query)


@pytest.mark.parametrize(
    ("options", "ways", "shots", "queries"),
    [
        ({"protocol": "five-shot"}, {5, 6, 7}, 5, 9),
        ({"protocol": "one-shot"}, {5}, 1, 7),
        ({"shots": 1}, {5}, 1, 10),
        ({"shots": 12}, {5}, 12, 2),
        ({"ways": 3, "queries": 4}, {3}, 5, 4),
    ],
)
def test_other_protocols(options, ways, shots, queries):
    episodes = toy([14] * 7).episodes(count=40, **options)
    assert {len(per_class(episode.support)) for episode in episodes} == ways
    assert {n for episode in episodes for n in per_class(episode.support).values()} == {shots}
    assert {n for episode in episodes for n in per_class(episode.query).values()} == {queries}


def test_an_episode_stays_in_a_uniformly_drawn_alphabet():
    alphabets = [family(0, 6), family(6, 36), family(36, 40)]
    data = toy([6] * 40, Hierarchy("alphabet", alphabets))

    def homes(**options):
        drawn = [set(per_class(episode.query)) for episode in data.episodes(count=200, **options)]
        return [sum(labels <= set(alphabet) for labels in drawn) for alphabet in alphabets]

    for protocol in "varying", "five-shot", "one-shot":
        small, large, too_small = homes(protocol=protocol)
        assert (small + large, too_small) == (200, 0) and stats.binomtest(small, 200).pvalue > ALIKE
    assert sum(homes(shots=1)) < 100 and sum(homes(hierarchy=False)) < 100


def test_a_wordnet_node_gives_all_its_leaves_or_fifty():
    nodes = [family(0, 4), family(0, 7), family(0, 60), family(0, 393)]
    drawn = [set(per_class(e.query)) for e in toy([2] * 393, Hierarchy("wordnet", nodes)).episodes(count=60)]
    assert set(map(len, drawn)) == {7, 50}
    assert set().union(*drawn) == set(nodes[2])


def test_a_querys_position_says_nothing_of_its_label():
    episodes = toy([20] * 5).episodes(1, 500)
    hits = [[item.label == e.support[0].label for item in e.query] for e in episodes]
    assert stats.chisquare(np.sum(hits, axis=0)).pvalue > ALIKE
    neighbours = [e.query[at].label == e.query[at + 1].label for e in episodes for at in range(49)]
    assert np.mean(neighbours) == pytest.approx(9 / 49, abs=0.01)


def test_sampling_is_uniform_over_a_large_class():
    size = 30_000
    episodes = toy([size] * 2).episodes(1, 1500, ways=2, queries=1)
    pairs = [(s, q) for e in episodes for s in e.support for q in e.query if s.label == q.label]
    rows = np.array([(int(s.name), int(q.name)) for s, q in pairs]) / size
    assert stats.kstest(rows.ravel(), "uniform").pvalue > ALIKE
    assert stats.kstest(abs(rows[:, 0] - rows[:, 1]), lambda d: 1 - (1 - d) ** 2).pvalue > ALIKE


@pytest.mark.parametrize("options", [{}, {"shots": 5}])
def test_a_group_key_keeps_a_track_on_one_side(options):
    frames = Names(f"{track:05d}_{frame:05d}.ppm" for track in range(7) for frame in range(30))
    data = ClassificationDataset("signs", dict.fromkeys("abcde", frames), Files({}), synthetic=True)

    def tracks(items):
        return {(item.label, item.name[:5]) for item in items}

    assert all(tracks(e.support) & tracks(e.query) for e in data.episodes(count=30, **options))
    grouped = data.episodes(count=30, group="prefix", **options)
    assert not any(tracks(e.support) & tracks(e.query) for e in grouped)
    assert len(tracks(item for e in grouped for item in e.query)) == 35
    assert {len(e.query) for e in grouped} == {50} and grouped.settings["group"] == "prefix"
    with pytest.raises(InputError, match="210 images in 1 groups"):
        data.episodes(group=len, **options)


def test_an_episode_depends_only_on_seed_and_index():
    data = toy([30] * 12)
    episodes = data.episodes(count=9, seed=4).items
    data.classes = dict(reversed(data.classes.items()))
    assert data.episodes(count=3, seed=4).items == episodes[:3]
    assert not {e.query for e in data.episodes(count=9, seed=5)} & {e.query for e in episodes}


def test_another_process_and_hash_seed_replays_imagenet(load, tmp_path):
    edges = [(f"n1000000{leaf % 3}", f"n{20000000 + leaf}") for leaf in range(18)]
    layouts.ilsvrc_2012(tmp_path, edges + [("n00001740", f"n1000000{node}") for node in range(3)])
    for _, leaf in edges:
        layouts.picture(tmp_path / leaf / "second.JPEG")
    script = (
        "import sys, pathlib; from fsslab.data.classification import find_loader;"
        "from fsslab.storage.hashing import digest; root = pathlib.Path(sys.argv[1]);"
        "print(digest(find_loader(root)(root).episodes(count=20).items), 'tensorflow' in sys.modules)"
    )
    for hash_seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        printed = subprocess.check_output([sys.executable, "-c", script, tmp_path], env=environment, text=True)
        assert printed.split() == [digest(load(tmp_path).episodes(count=20).items), "False"]


def test_episodes_are_exported_with_their_settings(load, tmp_path):
    data = load(layouts.class_folders(tmp_path / "own", dict.fromkeys("abcde", 4)))
    episodes = data.episodes(count=3, seed=7, protocol="one-shot")
    episodes.save(tmp_path / "episodes.json")
    again = load_episodes(tmp_path / "episodes.json", data)
    assert again.items == episodes.items
    assert again.settings.items() >= {"protocol": "one-shot", "seed": 7, "ways": 5, "shots": 1}.items()


def test_fifty_million_rows_take_no_memory():
    tracemalloc.start()
    data = toy([10_000_000] * 5)
    data.episodes(count=3)
    data.episodes(count=1, group=int)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4e6 and len(pickle.dumps(data)) < 2000
    names = data.classes["c0"]
    assert [name in names for name in ("9999999", "10000000", "07", "-1", 7)] == [True] + [False] * 4


def test_a_thousand_classes_need_few_file_handles(load, tmp_path):
    resource = pytest.importorskip("resource")
    layouts.quickdraw(tmp_path / "quickdraw", map(str, range(1000)))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        data = load(tmp_path / "quickdraw")
        images = [data.image(item) for item in data.episodes(1, 1, ways=1000)[0].support]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(images) == 1000


def test_too_few_classes_are_named_with_the_empty_folders(load, tmp_path):
    data = load(layouts.class_folders(tmp_path / "pets", {"cat": 4, "dog": 3, "fox": 0}))
    with pytest.raises(InputError, match=r"pets has 2 classes \(cat with 4.*without images: fox.*needs 5"):
        data.episodes(1)


def test_a_small_class_is_named_or_passed_over():
    data = toy([20] * 30 + [3])
    with pytest.raises(InputError, match=r"'c30' of toy has 3 images.*needs 6: 5 as support"):
        data.episodes(5, 1)
    assert not any("c30" in per_class(e.support) for e in data.episodes(5, 50, min_images=6))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shots": 0}, "shots must"),
        ({"ways": 1}, "ways must"),
        ({"queries": 1.5}, "queries must"),
        ({"count": 0}, "count must"),
        ({"seed": -1}, "seed must"),
        ({"protocol": "5shot"}, "five-shot"),
        ({"protocol": "varying", "shots": 2}, "sets its own"),
        ({"group": "track"}, "prefix"),
        ({}, "largest has 3.*hierarchy=False"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(InputError, match=message):
        toy([20] * 6, Hierarchy("alphabet", [family(0, 3), family(3, 6)])).episodes(**options)
