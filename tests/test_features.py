import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import fsslab
from fsslab.storage.feature_cache import FeatureCache, without_disk

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FSSLAB_CACHE", str(tmp_path))
    monkeypatch.setenv("FSSLAB_FEATURES_GB", "0.25")


class Extractor:
    def __init__(self, floats=1000):
        self.calls, self.floats = 0, floats

    def __call__(self, pixels):
        self.calls += 1
        return [torch.full((self.floats,), float(pixels.sum())), torch.ones(2, dtype=torch.bfloat16)]


def stored(folder):
    return sorted(folder.glob("features/*/*"))


def test_features_are_known_by_content_and_by_extractor():
    extract = Extractor()
    first = FeatureCache("weights", CPU).get(np.arange(4), extract)
    torch.testing.assert_close(FeatureCache("weights", CPU).get(np.arange(4), extract), first)
    assert extract.calls == 1
    FeatureCache("other weights", CPU).get(np.arange(4), extract)
    FeatureCache("weights", CPU).get(np.arange(4)[::-1], extract)
    with without_disk():
        FeatureCache("weights", CPU).get(np.arange(4), extract)
    assert extract.calls == 4


def test_large_features_are_written_only_when_memory_is_full(tmp_path):
    cache, extract = FeatureCache("weights", CPU, gigabytes=0.015), Extractor(2_500_000)
    cache.get(np.array([1]), extract)
    assert not stored(tmp_path)
    cache.get(np.array([2]), extract)
    assert cache.get(np.array([1]), extract)[0][-1] == 1 and extract.calls == 2


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:-99] + b"\7" + b[-98:]])
def test_a_damaged_entry_is_computed_again_and_replaced(damage, tmp_path):
    extract = Extractor()
    wanted = FeatureCache("weights", CPU).get(np.arange(4), extract)
    (file,) = stored(tmp_path)
    file.write_bytes(damage(file.read_bytes()))
    for _ in range(2):
        torch.testing.assert_close(FeatureCache("weights", CPU).get(np.arange(4), extract), wanted)
    assert extract.calls == 2


def test_the_disk_is_bounded_and_old_entries_give_way(tmp_path, monkeypatch):
    monkeypatch.setenv("FSSLAB_FEATURES_GB", str(2**-12))
    seen = []
    for weights in "ab":
        for i in range(200):
            FeatureCache(weights, CPU).get(np.array([i]), Extractor())
        assert 2**17 < sum(file.stat().st_size for file in stored(tmp_path)) <= 2**18
        seen.append(set(stored(tmp_path)))
        for file in stored(tmp_path):
            os.utime(file, (0, 0))
    assert not seen[0] & seen[1]


def test_no_disk_is_used_at_zero_or_where_it_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "features").write_text("in the way")
    assert FeatureCache("weights", CPU).get(np.array([3]), Extractor())[0][0] == 3
    (tmp_path / "features").unlink()
    monkeypatch.setenv("FSSLAB_FEATURES_GB", "0")
    FeatureCache("weights", CPU).get(np.array([3]), Extractor())
    assert not list(tmp_path.iterdir())
    monkeypatch.setenv("FSSLAB_FEATURES_GB", "plenty")
    with pytest.raises(fsslab.InputError, match="FSSLAB_FEATURES_GB"):
        FeatureCache("weights", CPU).get(np.array([3]), Extractor())


def test_only_stored_runs_write_features_by_default_and_only_the_owner_can_read_them(lesions, tmp_path, monkeypatch):
    monkeypatch.delenv("FSSLAB_FEATURES_GB")
    monkeypatch.setattr(fsslab.storage.feature_cache, "DISK_GIGABYTES", 0.25)
    method = fsslab.segmenter("panet", backbone="resnet18.a1_in1k", image_size=64)
    fsslab.evaluate(method, lesions.episodes(1, 1), size=64)
    assert not list(tmp_path.iterdir())
    fsslab.evaluate(method, lesions.episodes(1, 1, seed=1), size=64, store=True)
    assert stored(tmp_path) and not [path for path in tmp_path.rglob("*") if path.stat().st_mode & 0o077]


def hammer():
    fsslab.storage.feature_cache._FRESH_SECONDS = 0
    for i in np.random.default_rng().integers(100, size=1500):
        assert (FeatureCache("weights", CPU).get(np.array([i]), Extractor())[0] == i).all()


def test_two_processes_share_a_cache_that_keeps_evicting(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.setenv("FSSLAB_FEATURES_GB", str(2**-12))
    command = [sys.executable, "-c", "from tests.test_features import hammer; hammer()"]
    processes = [subprocess.Popen(command, cwd=pytestconfig.rootpath) for _ in range(2)]
    assert [process.wait(300) for process in processes] == [0, 0] and stored(tmp_path)


@pytest.mark.parametrize("name", ["auto", "hsnet", "panet"])
def test_a_method_predicts_the_same_from_the_disk(name, shots, tmp_path):
    (image, query, *_), (mask, *_) = shots
    method = fsslab.segmenter(name, image_size=112)
    wanted, files = method.fit([image], [mask]).predict(query), stored(tmp_path)
    for file in files:
        os.utime(file, (0, 0))
    assert np.array_equal(pickle.loads(pickle.dumps(method)).fit([image], [mask]).predict(query), wanted)
    assert files and all(file.stat().st_mtime for file in files)
