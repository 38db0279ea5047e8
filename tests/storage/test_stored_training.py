import errno
import shutil
from pathlib import Path
from threading import Event, Thread

import numpy as np
import pytest
import timm
import torch
from filelock import FileLock
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import fsslab
from fsslab import InputError
from fsslab.storage import load_tensors, locking
from fsslab.training import episodic, train_variants
from fsslab.training.segmentation import SegmentationJob

SEGMENTER = {"backbone": "resnet18.a1_in1k", "image_size": 32, "batch_size": 1, "steps": 2, "adapter": "none"}
BACKBONE = {"image_size": 32, "batch_size": 2, "steps": 1, "validate_every": 0}


class Scaled(nn.Module):
    def __init__(self, activation=None):
        super().__init__()
        self.head = nn.Conv2d(3, 4, 8, stride=8)
        self.scale = 2.0
        self.activation = activation or nn.Tanh()

    def forward(self, images):
        return self.activation(self.scale * self.head(images)).flatten(1)


@pytest.fixture
def data(data_directory):
    return fsslab.load_dataset(data_directory)


def flip_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0xFF
    path.write_bytes(content)


def test_a_moved_dataset_is_reused_and_force_trains_again(data, data_directory, capsys):
    checkpoint = fsslab.train(data, **SEGMENTER)
    moved_data = fsslab.load_dataset(shutil.move(data_directory, data_directory.with_name("moved")))
    assert fsslab.train(moved_data, cache_gb=1, **SEGMENTER) == checkpoint and "Reused" in capsys.readouterr().err
    assert fsslab.train(moved_data, force=True, **SEGMENTER) == checkpoint and "Reused" not in capsys.readouterr().err


def test_a_reused_backbone_names_its_renamed_domain(tmp_path, capsys):
    for index in range(4):
        (tmp_path / f"old/class{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 32), (60 * index, 0, 0)).save(tmp_path / f"old/class{index % 2}/{index}.png")
    options = BACKBONE | {"backbone": "resnet10-32"}
    fsslab.train(fsslab.load_dataset(tmp_path / "old"), **options)
    checkpoint = fsslab.train(fsslab.load_dataset((tmp_path / "old").rename(tmp_path / "new")), **options)
    assert "Reused" in capsys.readouterr().err and list(load_tensors(checkpoint, "backbone")[1]["trained_on"]) == [
        "new"
    ]


@pytest.mark.parametrize("is_damaged", [False, True])
def test_only_an_intact_state_is_resumed(is_damaged, data, cache_directory, capsys):
    with pytest.raises(TimeoutError):
        train_variants(data, {"only": {}}, timeout=0, **SEGMENTER)
    if is_damaged:
        flip_byte(next(cache_directory.rglob("state.pt")))
    content = fsslab.train(data, **SEGMENTER).read_bytes()
    assert ("Resumed training on data after step 1 of 2" in capsys.readouterr().err) != is_damaged
    flip_byte(next(cache_directory.rglob("checkpoint.safetensors")))
    assert fsslab.train(data, **SEGMENTER).read_bytes() == content


@pytest.mark.parametrize("fault", ["unwritable", "full"])
def test_out_is_written_although_the_cache_fails(fault, data, cache_directory, tmp_path, monkeypatch):
    write_bytes = Path.write_bytes

    def fail_in_cache(path, content):
        if path.is_relative_to(cache_directory):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    if fault == "full":
        monkeypatch.setattr(Path, "write_bytes", fail_in_cache)
    else:
        monkeypatch.setenv("FSSLAB_CACHE", str(tmp_path / "data/images/0.png/cache"))
    checkpoint = fsslab.train(data, tmp_path / "output/model.safetensors", **SEGMENTER)
    assert load_file(checkpoint) and list(checkpoint.parent.iterdir()) == [checkpoint]


def test_out_replaces_only_an_unmodified_checkpoint(data, tmp_path):
    path = fsslab.train(data, tmp_path / "model.safetensors", **SEGMENTER)
    first_content = path.read_bytes()
    assert fsslab.train(data, path, seed=1, **SEGMENTER).read_bytes() != first_content
    with safe_open(path, "pt") as file:
        fsslab_metadata = file.metadata()
    edited_weights = {name: tensor + 1 for name, tensor in load_file(path).items()}
    for metadata in (fsslab_metadata, None):
        save_file(edited_weights, path, metadata)
        with pytest.raises(InputError, match=r"model\.safetensors exists"):
            fsslab.train(data, path, **SEGMENTER)
        torch.testing.assert_close(load_file(path), edited_weights)


@pytest.mark.parametrize("name", ["bank.json", "synthetic-shapes.safetensors"])
def test_a_bank_does_not_replace_a_foreign_file(name, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match=f"{name} exists"):
        fsslab.build_bank([fsslab.load_dataset("synthetic-shapes")], tmp_path, preset="smoke")
    assert (tmp_path / name).read_text() == "{}"


def test_a_lock_without_a_heartbeat_is_taken_over(cache_directory, monkeypatch):
    monkeypatch.setattr(locking, "STALE_SECONDS", 0.01)
    waits = []
    with FileLock(cache_directory / "lock"), locking.lock_directory(cache_directory, lambda: waits.append(True)):
        assert waits == [True]


def test_a_held_lock_is_waited_for(cache_directory):
    is_waiting = Event()
    order = []

    def append_under_lock():
        with locking.lock_directory(cache_directory, is_waiting.set):
            order.append("second")

    with locking.lock_directory(cache_directory, is_waiting.set):
        thread = Thread(target=append_under_lock)
        thread.start()
        assert is_waiting.wait(60)
        order.append("first")
    thread.join()
    assert order == ["first", "second"]


@pytest.mark.parametrize("predicts_foreground", [False, True])
def test_a_model_that_predicts_only_background_is_an_error(predicts_foreground, data, tmp_path, monkeypatch):
    method = fsslab.segmenter("all-foreground")
    if not predicts_foreground:
        method.fit = lambda images, masks: fsslab.segmentation.trivial.FixedMasks([np.zeros((1, 1), bool)])
    monkeypatch.setattr(SegmentationJob, "_method", lambda job: method)
    monkeypatch.setattr(episodic, "MIN_DIAGNOSED_STEPS", 2)
    path = tmp_path / "model.safetensors"
    if not predicts_foreground:
        for _ in ("trained", "reused"):
            with pytest.raises(InputError, match="predicts only background"):
                fsslab.train(data, path, **SEGMENTER)
        assert not path.exists()
    fsslab.train(data, path, allow_background_only=not predicts_foreground, **SEGMENTER)
    assert bool(fsslab.segmenter("hsnet", checkpoint=path).record["notes"]) != predicts_foreground


@pytest.mark.parametrize(
    ("create_module", "is_self_contained"),
    [
        (lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(2), nn.Flatten()), True),
        (lambda: timm.create_model("resnet10t", num_classes=0), True),
        (Scaled, True),
        (lambda: Scaled(torch.sin), False),
    ],
)
def test_the_checkpoint_of_a_module_loads(create_module, is_self_contained, task):
    module = create_module()
    checkpoint = fsslab.train(fsslab.load_dataset("synthetic-shapes"), backbone=module, **BACKBONE)
    images, labels, queries, _ = task

    def compute_logits(**options):
        return fsslab.classifier("ncc", image_size=32, **options).fit(images, labels).logits(queries)

    logits = compute_logits(checkpoint=checkpoint, backbone=create_module())
    assert not torch.equal(logits, compute_logits(backbone=module))
    if is_self_contained:
        assert torch.equal(compute_logits(checkpoint=checkpoint), logits)
    else:
        with pytest.raises(InputError, match="as `backbone`"):
            compute_logits(checkpoint=checkpoint)
