import errno
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import fsslab

KILLED = """
import os, signal, fsslab
method, fit, fits = fsslab.segmenter("copy-mask"), fsslab.segmentation.Segmenter.fit, iter(range(3, -1, -1))
type(method).fit = lambda *arguments: fit(*arguments) if next(fits) else os.kill(os.getpid(), signal.SIGKILL)
fsslab.evaluate(method, fsslab.load_dataset("synthetic-lesions").episodes(1, 5), size=64, store=True)
"""
STUDY = """
import os, signal, sys, fsslab
from fsslab.evaluation.scoring import SCORERS
score, left = SCORERS["segmentation"], iter(range(int(sys.argv[2]), -1, -1))
SCORERS["segmentation"] = lambda *given: score(*given) if next(left) else os.kill(os.getpid(), signal.SIGKILL)
fsslab.studies.run("components", preset="smoke", datasets=["synthetic-scans"]).save(sys.argv[1])
"""


@pytest.fixture
def score(lesions, tmp_path, monkeypatch):
    """Evaluates in a store of its own, and gives the results and the number of fits that it took."""
    monkeypatch.setenv("FSSLAB_CACHE", str(tmp_path))

    def score(store=True):
        method, fits = fsslab.segmenter("copy-mask"), []
        fit = fsslab.segmentation.Segmenter.fit
        monkeypatch.setattr(type(method), "fit", lambda *arguments: fits.append(1) or fit(*arguments))
        return fsslab.evaluate(method, lesions.episodes(1, 5), size=64, store=store), len(fits)

    return score


def test_a_killed_evaluation_resumes(score):
    assert subprocess.run([sys.executable, "-c", KILLED]).returncode == -9
    results, fits = score()
    pd.testing.assert_frame_equal(results.table, score(store=False)[0].table)
    assert fits == 2


@pytest.mark.parametrize("damage", [lambda text: text[:20], lambda text: "{}", lambda text: text.replace("0.", "1.")])
def test_a_damaged_entry_costs_only_itself(damage, score, tmp_path):
    first, _ = score()
    (entry,) = tmp_path.rglob(f"{first.table['key'][2]}.json")
    entry.write_text(damage(entry.read_text()))
    again, fits = score()
    pd.testing.assert_frame_equal(again.table, first.table)
    assert fits == 1


def test_a_killed_study_is_finished_by_two_kernels_that_share_its_store(tmp_path):
    def start(name, store, episodes=1000):
        settings = os.environ | {"FSSLAB_CACHE": str(tmp_path / store), "OMP_NUM_THREADS": "1"}
        return subprocess.Popen([sys.executable, "-c", STUDY, tmp_path / name, str(episodes)], env=settings)

    assert [run.wait() for run in [start("straight", "own"), start("killed", "shared", 3)]] == [0, -9]
    assert [run.wait() for run in [start("first", "shared"), start("second", "shared")]] == [0, 0]
    assert len({(tmp_path / name).read_text() for name in ("straight", "first", "second")}) == 1


def test_missing_weights_while_offline_are_one_message(tmp_path):
    settings = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "fsslab", "evaluate", "synthetic-scans", "--count", "1"]
    done = subprocess.run(command, env=settings, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("Error: Cannot get the weights of 'vit_small")
    assert done.stderr.count("\n") == 1


def test_a_full_disk_harms_no_result(score, tmp_path, monkeypatch):
    expected, _ = score(store=False)
    expected.save(tmp_path / "results.json")

    def half_written(path, text, **_):
        path.write_bytes(text[:9].encode())
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_text", half_written)
    assert score()[0].score == expected.score
    with pytest.raises(OSError, match="No space"):
        expected.save(tmp_path / "results.json")
    assert fsslab.Results.load(tmp_path / "results.json").score == expected.score
    assert [file.name for file in tmp_path.rglob("*") if file.is_file()] == ["results.json"]


def test_weights_load_on_a_new_connection_under_an_endless_timeout():
    load = "fsslab.classifier('ncc', backbone='resnet18.a1_in1k')"
    ignore_cache = "fsslab.backbones.pretrained.try_to_load_from_cache = lambda *_: None"
    setup = f"import fsslab.backbones.pretrained, huggingface_hub; {ignore_cache}"
    code = f"{setup}; {load}; huggingface_hub.close_session(); {load}"
    settings = os.environ | {"HF_HUB_ETAG_TIMEOUT": str(10**9)}
    assert subprocess.run([sys.executable, "-c", code], env=settings).returncode == 0
