"""Segmentation checkpoints: ours, which hold their configuration, and published HSNet ones."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from fsslab.backbones.pretrained import load_weights
from fsslab.backbones.pyramid import PyramidBackbone, stock_pyramid
from fsslab.data.images import Size
from fsslab.errors import InputError
from fsslab.runtime import Runtime, seeded
from fsslab.segmentation.adapters import AdapterSpec
from fsslab.segmentation.anchors import AnchoredNetwork
from fsslab.segmentation.network import Network
from fsslab.storage import PathLike, Record, load_tensors, save_tensors

BUNDLED = Path(__file__).parent / "weights"
PAPER_BACKBONE, PAPER_SIZE = "resnet50.tv_in1k", 400


def save_network(path: PathLike, network: Network, image_size: Size, training: Record, *, half: bool) -> None:
    adapter = asdict(network.spec) if network.spec else None
    record = {
        "backbone": network.backbone.name,
        "image_size": image_size,
        "adapter": adapter,
        "training": training,
    }
    save_tensors(path, "segmenter", network.state_dict(), record, half=half)


def load_network(path: PathLike, backbone: str | None, runtime: Runtime, kind: Any = Network) -> tuple[Any, Record]:
    """A frozen network and its record. A published file has no record, but may bring its own backbone.

    With no ``kind``, it is whichever the file holds.
    """
    weights, stored = load_tensors(path, "segmenter")
    kind = kind or (AnchoredNetwork if any("reference_layer" in name for name in weights) else Network)
    record: Record = {"backbone": backbone or PAPER_BACKBONE, "image_size": PAPER_SIZE, "adapter": None} | stored
    if backbone not in (None, record["backbone"]):
        raise InputError(
            f"{path} was trained on the backbone {record['backbone']!r}, not {backbone!r}. Leave `backbone` out, "
            "or train a checkpoint for it with `fsslab train`."
        )
    own = {name.removeprefix("backbone."): weights.pop(name) for name in list(weights) if name.startswith("backbone.")}
    own = {name: tensor for name, tensor in own.items() if not name.startswith("fc.")}
    pyramid = PyramidBackbone(record["backbone"], runtime, own) if own else stock_pyramid(record["backbone"], runtime)
    with seeded(0):
        network = kind(pyramid, AdapterSpec.parse(record["adapter"]))
    load_weights(network, weights, path, f"{kind.title} on {record['backbone']}")
    return network.requires_grad_(False), record
