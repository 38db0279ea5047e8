import numpy as np
import pytest

import fsslab
from fsslab import InputError
from fsslab.data import Item, load_episodes
from fsslab.data.segmentation import SAMPLES
from fsslab.data.segmentation.dataset import PairedFiles


def test_supports_are_distinct_and_classes_take_turns(lesions):
    for episode in lesions.episodes(shots=5, count=200):
        items = episode.support + episode.query
        assert len(set(items)) == 6
        assert {item.label for item in items} == {list(lesions.classes)[episode.index % 3]}


def test_an_episode_depends_on_seed_and_index_alone(lesions):
    assert list(lesions.episodes(2, 5, seed=1)) == list(lesions.episodes(2, 50, seed=1)[:5])
    assert list(lesions.episodes(2, 5, seed=1)) != list(lesions.episodes(2, 5, seed=2))
    one, five = lesions.episodes(1, 5)[4], lesions.episodes(5, 5)[4]
    assert (one.query, one.support) == (five.query, five.support[:1])


def test_saved_episodes_come_back(lesions, tmp_path):
    lesions.episodes(3, 6).save(tmp_path / "episodes.json")
    assert list(load_episodes(tmp_path / "episodes.json", lesions)) == list(lesions.episodes(3, 6))
    assert list(load_episodes(tmp_path / "episodes.json", lesions, shots=1)) == list(lesions.episodes(1, 6))
    with pytest.raises(InputError, match="only 3 shots"):
        load_episodes(tmp_path / "episodes.json", lesions, shots=5)
    with pytest.warns(match="other files"), pytest.raises(InputError, match="lacks"):
        load_episodes(tmp_path / "episodes.json", fsslab.load_dataset("synthetic-scans"))


def test_a_table_may_not_use_the_query_as_a_support(lesions, tmp_path):
    (tmp_path / "episodes.csv").write_text("class,query,supports\ndark,dark/1,dark/2 dark/1\n")
    with pytest.raises(InputError, match="distinct supports"):
        load_episodes(tmp_path / "episodes.csv", lesions)


def test_no_row_of_a_table_is_dropped_over_its_domains_spelling(lesions, tmp_path):
    rows = "Domain;Class;Query;Supports\nSynthetic-Lesions ;dark;dark/0;dark/1\nother;a;b;c\n"
    (tmp_path / "a.csv").write_text(rows)
    assert len(fsslab.data.load_episodes(tmp_path / "a.csv", lesions)) == 1
    (tmp_path / "a.csv").write_text(rows + ";dark;dark/2;dark/3")
    with pytest.raises(InputError, match="has no domain"):
        fsslab.data.load_episodes(tmp_path / "a.csv", lesions)


def test_too_many_shots_are_refused_with_the_counts(lesions):
    with pytest.raises(InputError, match=r"'dark' .* has 40 images"):
        lesions.episodes(shots=40)


@pytest.mark.parametrize("name", SAMPLES)
def test_synthetic_domains_are_seeded_and_labelled(name):
    data, same, other = (fsslab.load_dataset(name, seed=seed) for seed in (0, 0, 1))
    item = data.items()[0]
    assert np.array_equal(data.image(item), same.image(item)) and data.fingerprint == same.fingerprint
    assert not np.array_equal(data.image(item), other.image(item)) and data.fingerprint != other.fingerprint
    assert "synthetic" in repr(data).partition("(")[2]
    assert all(0.01 < data.mask(item).mean() < 0.95 for item in data.items()[:12])


@pytest.mark.parametrize("seed", range(20))
def test_any_data_set_gives_sound_episodes(seed):
    random = np.random.default_rng(seed)
    shots, sizes = int(random.integers(1, 6)), random.integers(1, 20, random.integers(1, 8))
    pairs = {Item(f"class {c}", f"image {i}"): None for c, extra in enumerate(sizes) for i in range(shots + extra)}
    data = PairedFiles("any", pairs, exhaustive=bool(seed % 2), synthetic=True)
    episodes, fewer = (data.episodes(k, len(pairs), seed) for k in (shots, 1))
    for episode, short in zip(episodes, fewer, strict=True):
        items = {*episode.support, *episode.query}
        assert len(items) == shots + 1 and items <= pairs.keys() and len({item.label for item in items}) == 1
        assert (short.query, short.support) == (episode.query, episode.support[:1])
    assert not data.exhaustive or {episode.query[0] for episode in episodes} == pairs.keys()
