import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fsslab
from fsslab.cli import main


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs a command in ``tmp_path``, and gives its exit message (0 for success) and what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(command):
        monkeypatch.setattr(sys, "argv", ["fsslab", *command.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return run


def test_force_recomputes_and_the_cache_can_be_listed_and_cleared(run, tmp_path, monkeypatch):
    monkeypatch.setenv("FSSLAB_CACHE", str(tmp_path))
    Path("runs/mine/first").mkdir(parents=True)
    Path("runs/mine/first/notes.txt").write_text("not written by fsslab")
    command = "evaluate synthetic-scans --method copy-mask --count 2"
    assert ["Reused copy-mask" in run(command + flag)[1] for flag in ("", "", " --force")] == [False, True, False]
    (line,) = [line for line in run("cache list")[1].splitlines() if "copy-mask on synthetic-scans" in line]
    assert run(f"cache clear {line.split()[1]}")[0] == 0
    listing = run("cache list")[1]
    assert "copy-mask" not in listing and "all-foreground" in listing
    assert "'typo'" in run("cache clear typo")[0]
    assert run("cache clear")[0] == 0
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["notes.txt"]


def test_import_and_help_load_nothing_heavy():
    code = "import sys, fsslab, fsslab.cli; print({'torch', 'numpy', 'pandas', 'IPython'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
    assert "segment" in subprocess.check_output([sys.executable, "-m", "fsslab", "--help"], text=True)


def test_segment(run, shots, tmp_path):
    images, masks = shots
    (tmp_path / "new").mkdir()
    for name, values in {"a.png": images[0], "a_mask.png": masks[0], "new/b.png": images[1]}.items():
        Image.fromarray(values).save(tmp_path / name)
    (tmp_path / "new/broken.jpg").write_text("no picture")
    for name in ("phone.HEIC", "b.heic", "Thumbs.db", "._b.png"):
        (tmp_path / "new" / name).write_text("no picture")
    command = "segment --image a.png --mask a_mask.png --image-size 112"
    error, printed = run(f"{command} new --out masks")
    assert "2 of 3 queries" in error and "broken.jpg" in printed and "phone.HEIC" in printed
    expected = fsslab.segmenter(image_size=112).fit(images[:1], masks[:1]).predict(images[1])
    assert np.array_equal(np.asarray(Image.open("masks/b_mask.png")), 255 * expected)
    assert "exists already" in run(f"{command} new/b.png --out masks")[0]
    assert run(f"{command} new/b.png --out masks --overwrite")[0] == 0
    Image.fromarray(masks[1]).save("masks/b_mask.png")
    assert "fsslab did not write" in run(f"{command} new/b.png --out masks --overwrite")[0]
    assert "one of the inputs" in run(f"{command} a.png --out . --overwrite")[0]


def test_classify_keeps_names_as_text(run, task, tmp_path):
    names = dict(zip(dict.fromkeys(task[1]), ["=1+1", "007", "é"], strict=True))
    for i, (image, label) in enumerate(zip(*task[:2], strict=True)):
        (folder := tmp_path / "support" / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{i}.png")
    assert run("classify support support/=1+1 support/007 --method ncc")[0] == 0
    assert pd.read_csv("labels.csv", dtype=str)["label"].tolist() == ["'=1+1"] * 3 + ["007"] * 3


def test_train_then_evaluate(run):
    training = "--steps 1 --batch-size 1 --backbone resnet18.a1_in1k --image-size 64 --validate-every 0"
    assert run(f"train synthetic-objects --out head.safetensors {training}")[0] == 0
    methods = "--method dfn:adapters=removed --method dfn:steps=1,lr=0.01 --checkpoint head.safetensors"
    code, printed = run(f"evaluate synthetic-scans synthetic-aerial {methods} --count 2 --out results")
    assert code == 0 and all(word in printed for word in ("FB-IoU", "copy-mask", "lr=0.01", "data are synthetic"))
    summary = pd.read_csv("results/summary.csv").set_index(["method", "domain"])
    saved = fsslab.Results.load("results/copy-mask-synthetic-scans.json")
    assert len(summary) == 12 and summary.loc[("copy-mask", "synthetic-scans"), "score"] == pytest.approx(saved.score)


def test_evaluate_a_classifier(run):
    code, printed = run("evaluate digits --method ncc --method pa --shots 2 --ways 3 --count 3")
    assert code == 0 and "over ncc" in printed and "'ways': 3" in printed


def test_the_default_method_finds_the_task_of_a_folder_of_data_sets(run):
    for i, image in enumerate(np.random.default_rng(0).integers(256, size=(16, 32, 32, 3), dtype=np.uint8)):
        (folder := Path(f"sets/{'ab'[i % 2]}/class{i // 8}")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{i}.png")
    code, printed = run("evaluate sets --shots 1 --ways 2 --count 2 --image-size 56")
    assert code == 0 and "Accuracy" in printed and "mean" in printed


def test_bank_prints_seen_and_unseen(run):
    code, printed = run("bank synthetic-shapes digits --preset smoke --method ncc --set validate_every=0 --out banks")
    assert code == 0 and all(word in printed for word in ("mean seen", "mean unseen", "over erm", "Preset smoke"))
    assert run("urt banks/sam synthetic-shapes --steps 1 --out urt.safetensors")[0] == 0


def test_a_domain_too_small_for_an_episode_is_named(run, shared):
    data = shared / "data/classification"
    code, printed = run(f"evaluate {data / 'dtd'} {data / 'ilsvrc_2012'} --method ncc --shots 1 --count 2")
    assert code == 0 and "Not scored: " in printed and "dtd" in printed and "pretraining saw" in printed


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("evaluate nowhere", "no folder nowhere"),
        ("evaluate synthetic-scans --method hsnet --ways 5", "Unknown option 'ways'"),
        ("evaluate synthetic-scans --method sam", "Unknown segmentation method 'sam'"),
        ("evaluate synthetic-scans --shots 40", "has 40 images"),
        ("evaluate synthetic-scans --method dfn --image-size 64 --steps 2 --set lr=1e38", "Episode 0 of"),
        ("train . --out a.safetensors", "no layout"),
        ("data info digits --split train", "It has: test"),
        ("data download nothing", "Choose from"),
        ("report --set shotz=1", "Unknown parameter 'shotz'"),
    ],
)
def test_errors_are_one_message(run, command, message):
    assert message in run(command)[0]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("evaluate synthetic-scans --method copy-mask --count 2 --out .", "summary.csv"),
        ("evaluate synthetic-scans --method copy-mask --count 2 --out .", "copy-mask-synthetic-scans.json"),
        ("report --out .", "index.html"),
        ("report --out .", "00_start_here.html"),
        ("figures episode --out .", "episode.png"),
        ("figures cost --out .", "cost.pdf"),
        ("figures cost --page README.md", "README.md"),
    ],
)
def test_commands_do_not_replace_foreign_files(run, command, name):
    Path(name).write_text("foreign")
    assert f"{name} exists already" in run(command)[0]
    assert Path(name).read_text() == "foreign"


def test_evaluate_replaces_its_summary_until_it_is_edited(run):
    command = "evaluate synthetic-scans --method copy-mask --out results --count"
    assert run(f"{command} 2")[0] == run(f"{command} 3")[0] == 0
    Path("results/summary.csv").write_text("edited")
    assert "edited since" in run(f"{command} 2")[0]


def test_segment_reads_the_mask_with_foreground(run, shots, tmp_path):
    images, _ = shots
    expected = np.zeros(images[0].shape[:2], bool)
    expected[10:30, 10:30] = True
    Image.fromarray(images[0]).save(tmp_path / "a.png")
    Image.fromarray(np.uint8(255) * ~expected).save(tmp_path / "inverted.png")
    command = "segment a.png --image a.png --mask inverted.png --method copy-mask --out masks"
    assert "foreground='black'" in run(command)[0]
    assert run(f"{command} --foreground black")[0] == 0
    assert np.array_equal(np.asarray(Image.open("masks/a_mask.png")), 255 * expected)
