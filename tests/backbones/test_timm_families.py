"""Each timm family, with random weights, matches timm's own forward pass or raises an error that names it."""

import copy
import re

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import nn

import fsslab
from fsslab import InputError
from fsslab.backbones import pretrained
from fsslab.backbones.embedder import Embedder
from fsslab.backbones.patches import PatchBackbone
from fsslab.backbones.pyramid import PyramidBackbone
from fsslab.classification.adapters import adapted_layers, attach
from fsslab.data.images import resize_image
from fsslab.runtime import Runtime, seeded
from fsslab.segmentation.fptrans.network import Transformer, load_transformer

RUNTIME = Runtime.choose("cpu", "float32")
IMAGES = np.random.default_rng(0).integers(256, size=(2, 64, 64, 3), dtype=np.uint8)
RESNETS = [
    "resnet18",
    "resnet26d",
    "resnetblur18",
    "resnet50_gn",
    "seresnext26t_32x4d",
    "ecaresnet26t",
    "resnetrs50",
    "res2net50_26w_4s",
    "resnest14d",
    "skresnet18",
]
STANDARD_TRANSFORMERS = [
    "vit_tiny_patch16_224",
    "vit_small_patch14_reg4_dinov2",
    "vit_base_patch32_clip_224",
    "vit_base_patch16_siglip_224",
    "vit_medium_patch16_gap_240",
    "deit_tiny_distilled_patch16_224",
    "flexivit_small",
    "vit_tiny_r_s16_p8_224",
    "vit_small_r26_s32_224",
]
POSITION_DEPENDENT_TRANSFORMERS = [
    "eva02_tiny_patch14_224",
    "vit_small_patch16_dinov3",
    "vit_small_patch16_rope_mixed_224",
    "vit_relpos_small_patch16_224",
    "beit_base_patch16_224",
]
TRANSFORMERS = STANDARD_TRANSFORMERS + POSITION_DEPENDENT_TRANSFORMERS


@pytest.fixture
def references(monkeypatch):
    """Make timm build shallow networks with random weights, and return the list of their unmodified copies."""
    create_model = timm.create_model
    networks = []

    def create_random_model(name, **options):
        shape = {"depth": 2} if name in TRANSFORMERS else {"layers": (1, 2, 1, 1)} if name in RESNETS else {}
        network = create_model(name, **options | shape | {"pretrained": False}).eval()
        for tensor in network.state_dict().values():  # zero-initialised scales would hide the residual branches
            if tensor.ndim == 1 and tensor.is_floating_point():
                tensor.add_(torch.rand_like(tensor), alpha=0.3)
        networks.append(copy.deepcopy(network).requires_grad_(False))
        return network

    monkeypatch.setattr(timm, "create_model", create_random_model)
    monkeypatch.setattr(pretrained, "_find_cached_weights", lambda name: None)
    return networks


def normalise_images(network, images=IMAGES):
    mean, deviation = (torch.tensor(network.pretrained_cfg[key]) for key in ("mean", "std"))
    return ((torch.tensor(images) / 255 - mean) / deviation).permute(0, 3, 1, 2).contiguous()


def assert_matches(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3 * float(expected.abs().max()))


@pytest.mark.parametrize("name", RESNETS + TRANSFORMERS)
def test_classification_backbone_matches_timm(name, references):
    image_size = 56 if "patch14" in name else 64
    images = np.stack([resize_image(image, (image_size, image_size)) for image in IMAGES])
    embedder = Embedder.create(name, image_size, RUNTIME)
    batch = normalise_images(references[0], images)
    expected = references[0](batch)
    assert_matches(embedder.embed(list(images)), expected)
    stem, body = attach(embedder.network, "residual-matrix", RUNTIME)
    for layer in adapted_layers(body):
        layer.tensors = [torch.zeros(1, *tensor.shape, requires_grad=True) for tensor in layer.starts()]
    adapted = body(stem(batch))
    assert_matches(adapted.detach(), expected)
    adapted.sum().backward()
    assert all(layer.tensors[0].grad is not None for layer in adapted_layers(body))
    predictor = fsslab.classifier(backbone=name, image_size=image_size, device="cpu").fit(list(images), [0, 1])
    assert predictor.predict(list(images)) == [0, 1]


@pytest.mark.parametrize("name", RESNETS)
def test_pyramid_matches_timm(name, references):
    pyramid = PyramidBackbone(name, RUNTIME).pyramid(IMAGES)
    stages = references[0].forward_intermediates(normalise_images(references[0]), intermediates_only=True)
    for level, expected in zip(pyramid, stages[2:], strict=True):
        assert level.min() < 0
        assert_matches(level[:, -1].relu().movedim(3, 1), expected)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_patch_features_match_timm(name, references):
    backbone = PatchBackbone(name, 75, RUNTIME)
    reference = references[0]
    reference.patch_embed.strict_img_size = False
    batch = normalise_images(reference, resize_image(IMAGES[0], (backbone.size, backbone.size))[None])
    expected = reference.forward_features(batch)[0, reference.num_prefix_tokens :]
    assert len(expected) == backbone.cells**2
    assert_matches(backbone.patches(IMAGES[0], {1.0: 1.0}), F.normalize(expected, dim=1))


def encode_without_prompts(network):
    """Return the query's features when no block sees the prompt tokens and the support equals the query."""
    prefix_count = network.encoder.num_prefix_tokens

    class PromptBypass(nn.Module):
        def __init__(self, block):
            super().__init__()
            self.block = block

        def forward(self, tokens):
            indices = [*range(prefix_count), *range(-(network.cells**2), 0)]
            output = tokens.clone()
            output[:, indices] = self.block(tokens[:, indices])
            return output

    network = copy.deepcopy(network).eval().requires_grad_(False)
    network.encoder.blocks = nn.Sequential(*map(PromptBypass, network.encoder.blocks))
    features, _ = network.encode(IMAGES[None, [0, 0]], np.tri(64, dtype=bool)[None, None], np.random.default_rng(0))
    return features[0, 0].flatten(0, 1)


@pytest.mark.parametrize("name", STANDARD_TRANSFORMERS)
def test_fptrans_encoder_matches_timm(name, references):
    network = Transformer(name, 64, 1, None, RUNTIME)
    expected = references[0].forward_features(normalise_images(references[0]))
    assert_matches(encode_without_prompts(network), expected[0, references[0].num_prefix_tokens :])


@pytest.mark.parametrize("has_norm_pre", [True, False])
def test_fptrans_checkpoint_keeps_the_forward_pass_that_trained_it(has_norm_pre, references, tmp_path):
    with seeded(0):
        network = Transformer("vit_base_patch32_clip_224", 64, 1, None, RUNTIME)
    if not has_norm_pre:
        del network.record["norm_pre"]
    network.save(tmp_path / "clip.safetensors", {}, half=False)
    loaded, _ = load_transformer(tmp_path / "clip.safetensors", RUNTIME)
    assert_matches(encode_without_prompts(loaded), encode_without_prompts(network))


@pytest.mark.parametrize("name", [*POSITION_DEPENDENT_TRANSFORMERS, "resnet18"])
def test_fptrans_names_an_unsupported_backbone(name, references):
    with pytest.raises(InputError, match=name):
        Transformer(name, 64, 1, None, RUNTIME)


@pytest.mark.parametrize("name", ["convnext_atto", "test_byobnet", "swin_tiny_patch4_window7_224"])
def test_other_families_are_rejected_by_name(name, references):
    with pytest.raises(InputError, match=name):
        PatchBackbone(name, 64, RUNTIME)
    with pytest.raises(InputError, match=name):
        PyramidBackbone(name, RUNTIME)
    with pytest.raises(InputError, match=name):
        Embedder.create(name, 64, RUNTIME)


@pytest.mark.parametrize("name", ["vit_small_patch16_dinov3", "vit_tiny_r_s16_p8_224"])
def test_incompatible_image_size_is_an_input_error(name, references):
    with pytest.raises(InputError, match="image_size"):
        Embedder.create(name, 84, RUNTIME)


def test_interrupted_download_is_an_input_error(monkeypatch):
    class RemoteProtocolError(Exception):
        """Like the HTTP client's error, it is not an ``OSError``."""

    def fail_download(*args, **options):
        raise RemoteProtocolError("peer closed connection without sending complete message body")

    monkeypatch.setattr(pretrained, "_find_cached_weights", lambda name: None)
    monkeypatch.setattr(timm.models._builder, "load_pretrained", fail_download)
    with pytest.raises(InputError, match=r"resnet10t.*peer closed.*interrupted"):
        pretrained.create_network("resnet10t")


def test_truncated_weights_name_the_file_to_delete(monkeypatch, tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes(save({"weight": torch.zeros(100)})[:-10])
    monkeypatch.setattr(pretrained, "_find_cached_weights", lambda name: str(path))
    with pytest.raises(InputError, match=re.escape(f"Delete {path}")):
        pretrained.create_network("resnet10t")
