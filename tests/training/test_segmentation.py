from unittest.mock import patch

import pytest
import torch

import fsslab
from fsslab import InputError
from fsslab.backbones.pyramid import PyramidBackbone
from fsslab.segmentation import layouts
from fsslab.storage import load_tensors
from fsslab.training import train_variants

TINY = {"backbone": "resnet18.a1_in1k", "image_size": 64, "batch_size": 2, "steps": 2, "validate_every": 0}


@pytest.fixture(scope="module")
def source():
    return fsslab.load_dataset("synthetic-objects")


def weights(path):
    return load_tensors(path, "segmenter")[0]


def test_training_fits_a_small_set():
    data = fsslab.load_dataset("synthetic-lesions")
    data.classes = {"dark": data.classes["dark"][:8]}
    checkpoint = fsslab.train(data, **TINY | {"adapter": "none", "steps": 100, "image_size": 96})
    methods = fsslab.segmenter("hsnet", checkpoint=checkpoint), fsslab.segmenter("copy-mask")
    trained, copied = (fsslab.evaluate(method, data.episodes(1, 32), size=96) for method in methods)
    assert trained.score > copied.score + 5


def test_each_sam_target_gives_its_own_weights(source):
    trained = [weights(fsslab.train(source, sam=sam, **TINY)) for sam in ("none", "model", "dfn", "svn")]
    adapters = [state["adapters.0.factors.0"] for state in trained]
    assert not any(torch.equal(a, b) for i, a in enumerate(adapters) for b in adapters[:i])


@pytest.mark.parametrize("adapter", ["shallow", "deep,lora", "decoder,conv,serial"])
def test_a_checkpoint_brings_its_configuration(adapter, source, shots, tmp_path):
    checkpoint = fsslab.train(source, tmp_path / "head.safetensors", adapter=adapter, half=True, **TINY)
    method = fsslab.segmenter("dfn", checkpoint=checkpoint, steps=2)
    assert method.size == (64, 64) and method.network.position == adapter.split(",")[0]
    assert len(method.fit(shots[0][:1], shots[1][:1]).losses) == 2
    assert fsslab.segmenter("dfn", checkpoint=checkpoint, adapters="removed").fit(*shots).losses == []


VARIANTS = {"hsnet": {"adapter": "none"}, "svn": {}, "shallow": {"adapter": "shallow", "sam": "none", "steps": 3}}


def assert_equal_to_separate_runs(checkpoints, source, monkeypatch, cache_directory):
    monkeypatch.setenv("FSSLAB_CACHE", str(cache_directory))
    for name, options in VARIANTS.items():
        expected = fsslab.train(source, **TINY | options)
        assert expected != checkpoints[name]
        torch.testing.assert_close(weights(checkpoints[name]), weights(expected), rtol=0, atol=0)


def test_variants_share_backbone_passes_and_equal_separate_runs(source, monkeypatch, tmp_path):
    monkeypatch.setenv("FSSLAB_CACHE", str(tmp_path / "together"))
    monkeypatch.setattr(layouts, "should_fold", lambda device, image_size: True)
    monkeypatch.setitem(TINY, "device", "cpu")
    monkeypatch.setitem(TINY, "precision", "float32")
    with patch.object(PyramidBackbone, "pyramid", autospec=True, side_effect=PyramidBackbone.pyramid) as pyramid:
        checkpoints = train_variants(source, VARIANTS, **TINY)
    image_count = sum(len(call.args[1]) for call in pyramid.call_args_list)
    assert image_count == 2 * TINY["batch_size"] * TINY["steps"]
    assert_equal_to_separate_runs(checkpoints, source, monkeypatch, tmp_path / "separate")


def test_variants_resume_after_a_timeout(source, monkeypatch, tmp_path):
    monkeypatch.setenv("FSSLAB_CACHE", str(tmp_path / "sliced"))
    monkeypatch.setitem(TINY, "device", "cpu")
    for step in (1, 2):
        with pytest.raises(TimeoutError, match=f"after step {step} of 3"):
            train_variants(source, VARIANTS, timeout=0, **TINY)
    checkpoints = train_variants(source, VARIANTS, timeout=0, **TINY)
    assert_equal_to_separate_runs(checkpoints, source, monkeypatch, tmp_path / "separate")


def test_micro_batches_add_up(source):
    options = TINY | {"precision": "float32", "steps": 1}
    records = [load_tensors(fsslab.train(source, micro_batch=n, **options), "segmenter")[1] for n in (1, 2)]
    assert records[0]["training"]["losses"] == pytest.approx(records[1]["training"]["losses"], abs=2e-4)


def test_init_carries_the_head_over(source):
    first = fsslab.train(source, adapter="none", **TINY)
    second = fsslab.train(source, init=first, **TINY | {"lr": 1e-9, "seed": 5})
    name = "hpn_learner.decoder1.0.weight"
    torch.testing.assert_close(weights(second)[name], weights(first)[name])


def test_selection_is_on_the_source_unless_flagged(source, lesions):
    options = TINY | {"validate_every": 1, "validation_episodes": 2, "adapter": "none"}
    record = load_tensors(fsslab.train(source, **options), "segmenter")[1]["training"]
    assert (record["data"]["split"], record["validation"][0]["split"], record["selected_on"]) == ("train", "val", [])
    method = fsslab.segmenter("hsnet", checkpoint=fsslab.train(source, validation=lesions, **options))
    assert any("selected on a target" in note for note in fsslab.evaluate(method, lesions.episodes(1, 1)).notes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"adapter": "none", "sam": "svn"}, "there are none"),
        ({"adapter": "middle"}, "adapter position"),
        ({"steps": 0}, "steps must be"),
        ({"objective": "sam"}, "Unknown option 'objective'"),
        ({"out": "photo.png"}, "ends in .safetensors"),
        ({"lr": 1e30, "steps": 5}, "diverged"),
    ],
)
def test_bad_recipes(source, options, message):
    with pytest.raises(InputError, match=message):
        fsslab.train(source, **TINY | options)
