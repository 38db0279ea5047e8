import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import fsslab
from fsslab import InputError
from fsslab.backbones.lora import LoRA
from fsslab.runtime import seeded


def publish(folder, head, **extra):
    """The field's ResNet-18 from torchvision's parts, saved as SUR, URL and FlatFSL save it."""
    with seeded(len(folder.name)):
        network = torchvision.models.resnet18()
        network.conv1 = nn.Conv2d(3, 64, 5, stride=2, padding=1, bias=False)
    network.maxpool = network.fc = nn.Identity()
    folder.mkdir()
    state = network.state_dict() | {f"cls_fn.{name}": tensor for name, tensor in head.items()}
    torch.save({"epoch": 3, "state_dict": state, **extra}, folder / "model_best.pth.tar")
    return network.eval()


HEADS = {
    "sur": {"weight": torch.zeros(512, 7), "scale": torch.tensor(10.0)},
    "flatfsl": {"weight": torch.zeros(7, 512), "bias": torch.zeros(7)},
    "url": {"0.weight": torch.zeros(7, 512), "1.weight": torch.zeros(5, 512)},
}


@pytest.mark.parametrize("source", HEADS)
def test_published_checkpoints_load_with_meta_datasets_pixels(source, tmp_path):
    network = publish(tmp_path / source, HEADS[source], best_val_acc=np.float64(61.5))
    method = fsslab.classifier("ncc", checkpoint=tmp_path / source / "model_best.pth.tar", precision="float32")
    image = np.random.default_rng(0).integers(256, size=(200, 150, 3), dtype=np.uint8)
    pixels = F.interpolate(torch.tensor(image).permute(2, 0, 1)[None].float(), 84, mode="bilinear", align_corners=True)
    embedded = method.bank[source].embed([image]).cpu()
    torch.testing.assert_close(embedded, network(2 * pixels / 255 - 1), atol=1e-4, rtol=1e-4)
    assert sum(parameter.numel() for parameter in method.bank[source].network.parameters()) == 11_171_904


def test_seen_domains_come_from_the_checkpoints_record(tmp_path, task):
    publish(tmp_path / "birds-net", HEADS["sur"], args={"data.train": "cu_birds"})
    publish(tmp_path / "imagenet-net", HEADS["sur"], args={"data.train": ["ilsvrc_2012"]})
    method = fsslab.classifier("tsa", checkpoint=tmp_path, steps=0)
    assert list(method.bank) == ["imagenet-net", "birds-net"]
    seen = method.for_domain("cu_birds").fit(*task[:2]).details
    assert (seen["backbone"], seen["lr"]) == ("birds-net", 0.05)
    assert method.for_domain("mnist").fit(*task[:2]).details["lr"] == method.fit(*task[:2]).details["lr"] == 0.5
    with pytest.raises(InputError, match=r"does not fit resnet18: conv1\.weight"):
        fsslab.classifier("ncc", checkpoint=tmp_path / "birds-net", backbone="resnet18")


def test_imagenet_pretraining_is_noted_but_is_not_seen():
    record = fsslab.classifier("tsa").for_domain("ilsvrc_2012").record
    assert "pretraining saw" in record["notes"][0] and not record["seen"]


def test_lora_starts_as_the_network_and_merges():
    with seeded(0):
        network = nn.Sequential(nn.Conv2d(4, 6, 3), nn.Flatten(), nn.Linear(54, 5))
        lora, x = LoRA(network, rank=2), torch.randn(3, 4, 5, 5)
        assert torch.equal(lora(x), network(x))
        assert [tuple(p.shape) for p in lora.parameters() if p.requires_grad] == [(6, 12), (2, 54), (18, 6), (5, 2)]
        for up in lora.up:
            nn.init.normal_(up)
    adapted = lora(x)
    assert not torch.allclose(adapted, network(x))
    network.load_state_dict(lora.merged_weights(), strict=False)
    torch.testing.assert_close(network(x), adapted)
