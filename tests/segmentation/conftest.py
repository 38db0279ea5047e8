from functools import cache

import pytest

import fsslab
from fsslab.segmentation import layouts


@pytest.fixture(params=["sparse", "folded"])
def layout(request, monkeypatch):
    """Run a test in each layout of the 4D encoder, whatever the device."""
    monkeypatch.setattr(layouts, "should_fold", lambda device, image_size: request.param == "folded")
    return request.param


@pytest.fixture(scope="session")
def small_options():
    """What makes each method quick."""

    @cache
    def options(name):
        backbones = {"patnet": "resnet18.a1_in1k", "fptrans": "vit_tiny_patch16_224.augreg_in21k_ft_in1k"}
        if name in backbones:
            brief = {"steps": 1, "batch_size": 2, "image_size": 64, "validate_every": 1, "validation_episodes": 1}
            source = fsslab.load_dataset("synthetic-objects")
            return {"checkpoint": fsslab.train(source, method=name, backbone=backbones[name], **brief), "steps": 1}
        return {
            "dfn": {"image_size": (104, 136), "steps": 1},
            "abcdfss": {"image_size": (64, 96), "steps": 1, "backbone": "resnet18.a1_in1k"},
            "copy-mask": {},
            "all-foreground": {},
        }.get(name, {"image_size": 84})

    return options
