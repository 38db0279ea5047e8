"""The start-up optimisations take effect, and change no result."""

import gc
import subprocess
import sys
from unittest.mock import Mock

import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from fsslab.backbones.pretrained import create_network
from fsslab.cli.startup import reduce_startup_time
from fsslab.optim.descent import descend
from fsslab.segmentation.auto.adamw import FunctionalAdamW

RUN_AND_LIST_MODULES = """
import atexit, sys
from fsslab.cli import main
atexit.register(lambda: print(*sys.modules))
main()
"""


@pytest.mark.skipif(sys.version_info < (3, 15), reason="Lazy imports need Python 3.15")
@pytest.mark.parametrize(
    "command",
    [
        "segment a/0.png --image a/1.png --mask .mask.png --out output --image-size 56",
        "classify . a --image-size 56",
        "evaluate synthetic-lesions --method hsnet --count 1 --image-size 64",
    ],
)
def test_commands_do_not_import_unused_libraries(command, shots, tmp_path):
    images, masks = shots
    for index, image in enumerate(images):
        directory = tmp_path / "ab"[index // 2]
        directory.mkdir(exist_ok=True)
        Image.fromarray(image).save(directory / f"{index}.png")
    Image.fromarray(masks[1]).save(tmp_path / ".mask.png")
    arguments = [sys.executable, "-c", RUN_AND_LIST_MODULES, *command.split(), "--device", "cpu"]
    modules = set(subprocess.check_output(arguments, cwd=tmp_path, text=True).splitlines()[-1].split())
    assert "timm" in modules
    assert not modules & {"torch._dynamo", "sympy", "scipy.stats", "sklearn", "matplotlib"}


def test_interpreter_settings_are_restored():
    expected = list(sys.meta_path), list(gc.callbacks)
    with reduce_startup_time():
        assert (sys.meta_path, gc.callbacks) != expected
    assert (sys.meta_path, gc.callbacks) == expected


@pytest.mark.parametrize(
    ("name", "options"), [("resnet18.a1_in1k", {}), ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", {"img_size": 48})]
)
def test_cached_weights_equal_timms_and_need_no_request(name, options, monkeypatch):
    expected = timm.create_model(name, pretrained=True, num_classes=0, **options).state_dict()
    monkeypatch.setattr("timm.models._hub.hf_hub_download", Mock(side_effect=AssertionError))
    torch.testing.assert_close(create_network(name, **options).state_dict(), expected, rtol=0, atol=0)


def test_a_tensor_missing_from_the_cached_file_is_not_left_uninitialised(tmp_path, monkeypatch):
    weights = timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict()
    path = tmp_path / "model.safetensors"
    save_file({name: tensor for name, tensor in weights.items() if name != "conv1.weight"}, path)
    monkeypatch.setattr("fsslab.backbones.pretrained.try_to_load_from_cache", lambda *_: str(path))
    assert torch.equal(create_network("resnet18.a1_in1k").conv1.weight, weights["conv1.weight"])


def test_functional_adamw_takes_the_same_steps_as_adamw():
    actual = torch.linspace(-1, 1, 7)
    expected = actual.clone()
    descend(FunctionalAdamW([actual], lr=0.02, weight_decay=1.0), lambda: [actual.exp().sum()], 5)
    descend(torch.optim.AdamW([expected], 0.02, weight_decay=1.0, fused=True), lambda: [expected.exp().sum()], 5)
    assert torch.equal(actual, expected)
    assert actual[-1] < 0.9
