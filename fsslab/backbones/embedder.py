"""A classification backbone: its weights, their history, and its cached embeddings."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fsslab.backbones.architectures import CUSTOM, FIELD_RESNET, FROM_SCRATCH, Preprocessing, build, preprocessing_of
from fsslab.backbones.frozen import freeze
from fsslab.backbones.module_description import UndescribedModuleError, describe_module, rebuild_module
from fsslab.backbones.pretrained import load_weights
from fsslab.data.images import Size
from fsslab.errors import InputError
from fsslab.products import quick_products
from fsslab.runtime import Runtime, choose_batch_size, upload
from fsslab.storage import PathLike, Record, load_tensors, save_tensors
from fsslab.storage.hashing import digest, tensors_digest
from fsslab.storage.memory_cache import BoundedCache, content_key

HEAD = "cls_fn."
_DEFAULT_BATCH_SIZE = 64
_MAX_CUDA_BATCH_SIZE = 128
_WORKING_BYTES_PER_PIXEL = 1024


@dataclass(eq=False)
class Embedder:
    """The float32 ``network`` is the master copy; embeddings come from a frozen one on the runtime.

    Attributes:
        pretrained: Whether the weights descend from timm's, which were learned on ImageNet's 1,000 classes.
        trained_on: The classes of each domain that trained it since, oldest domain first.
        head: The tensors of its last training head, without their prefix.
    """

    network: nn.Module
    architecture: str
    preprocessing: Preprocessing
    runtime: Runtime
    pretrained: bool = False
    trained_on: dict[str, list[str]] = field(default_factory=dict)
    head: dict[str, Tensor] = field(default_factory=dict)
    cache: BoundedCache[Tensor] = field(default_factory=lambda: BoundedCache(0.25), init=False)

    @classmethod
    def create(
        cls,
        backbone: str | nn.Module,
        image_size: int | Size | None,
        runtime: Runtime,
        seed: int | None = None,
    ) -> "Embedder":
        """From a timm name with its stock weights or, given a ``seed``, with random ones; or from a module."""
        if isinstance(backbone, nn.Module):
            network = copy.deepcopy(backbone).float().cpu().eval()
            return cls(network, CUSTOM, preprocessing_of(backbone, image_size), runtime)
        if backbone in FROM_SCRATCH and seed is None:
            raise InputError(f"{backbone} has no stock weights. Give a `checkpoint`, or train one.")
        network, preprocessing = build(backbone, image_size, pretrained=seed is None, seed=seed or 0)
        return cls(network, backbone, preprocessing, runtime, pretrained=seed is None)

    @classmethod
    def load(
        cls, path: PathLike, backbone: str | nn.Module | None, image_size: int | Size | None, runtime: Runtime
    ) -> "Embedder":
        """From our checkpoint, or from a published SUR, URL or FlatFSL one."""
        weights, record = load_tensors(path, "backbone")
        architecture = record.get("architecture", backbone or FIELD_RESNET)
        head = {name.removeprefix(HEAD): weights.pop(name).float() for name in list(weights) if name.startswith(HEAD)}
        image_size = image_size or record.get("image_size")
        if architecture == CUSTOM or isinstance(backbone, nn.Module):
            architecture = CUSTOM
            network = _create_custom_network(path, backbone, record)
            preprocessing = preprocessing_of(network, image_size)
        elif backbone not in (None, architecture):
            raise InputError(f"{path} holds a {architecture}, not a {backbone}. Leave `backbone` out.")
        else:
            network, preprocessing = build(architecture, image_size, pretrained=False)
            weights = {name: tensor for name, tensor in weights.items() if not name.startswith(("fc.", "head."))}
        load_weights(network, weights, path, architecture)
        trained_on = record.get("trained_on", _published_domains(record))
        return cls(network, architecture, preprocessing, runtime, record.get("pretrained", False), trained_on, head)

    def save(self, path: PathLike, training: Record, *, half: bool = False) -> None:
        weights = self.network.state_dict() | {HEAD + name: tensor for name, tensor in self.head.items()}
        history = {"pretrained": self.pretrained, "trained_on": self.trained_on, "training": training}
        record: Record = {"architecture": self.architecture, "image_size": self.preprocessing.size} | history
        if self.architecture == CUSTOM:
            with suppress(UndescribedModuleError):  # loading it then needs the module as `backbone`
                record["module"] = describe_module(self.network)
        save_tensors(path, "backbone", weights, record, half=half)

    @cached_property
    def fingerprint(self) -> str:
        structure = repr(self.network) if self.architecture == CUSTOM else self.architecture
        return digest([structure, self.preprocessing, tensors_digest(self.network.state_dict())])

    @cached_property
    def frozen(self) -> nn.Module:
        return freeze(copy.deepcopy(self.network), self.runtime)

    @cached_property
    def width(self) -> int:
        return self.embed([np.zeros((*self.preprocessing.size, 3), np.uint8)]).shape[1]

    @cached_property
    def batch_size(self) -> int:
        """The number of images per pass of ``embed``."""
        height, width = self.preprocessing.size
        image_bytes = _WORKING_BYTES_PER_PIXEL * height * width
        return choose_batch_size(self.runtime.device, image_bytes, _MAX_CUDA_BATCH_SIZE, _DEFAULT_BATCH_SIZE)

    def batch(self, images: Sequence[np.ndarray]) -> Tensor:
        """The network's input for (H, W, 3) byte images of any sizes."""
        pixels = self.preprocessing.resize_batch(images)
        return self.preprocessing.normalise(upload(pixels, self.runtime.device)).to(self.runtime.dtype)

    @torch.inference_mode(False)
    @torch.no_grad()
    @quick_products()
    def embed(self, images: Sequence[np.ndarray]) -> Tensor:
        """(images, width) in float32. An image that was embedded before is known by its content."""
        keys = [content_key(image) for image in images]
        known = {key: row for key in keys if (row := self.cache.get(key)) is not None}
        new = list({key: image for key, image in zip(keys, images, strict=True) if key not in known}.items())
        for chunk in batched(new, self.batch_size):
            batch_keys, batch = zip(*chunk, strict=True)
            rows = torch.ops.aten.unbind_copy(self.frozen(self.batch(batch)).flatten(1).float())
            for key, row in zip(batch_keys, rows, strict=True):
                known[key] = self.cache.put(key, row)
        return torch.stack([known[key] for key in keys])


def is_checkpoint(source: object) -> bool:
    """Whether something given as a backbone is a file or folder, rather than a name or a module."""
    return isinstance(source, Path) or (
        isinstance(source, str) and (Path(source).exists() or Path(source).name != source)
    )


def _create_custom_network(path: PathLike, backbone: str | nn.Module | None, record: Record) -> nn.Module:
    """Return a copy of the module ``backbone``, or else the module that the checkpoint's ``record`` describes."""
    if isinstance(backbone, nn.Module):
        return copy.deepcopy(backbone).float().cpu().eval()
    remedy = "Pass a module of the same architecture as `backbone`, together with `checkpoint`."
    if backbone is not None or "module" not in record:
        raise InputError(f"{path} holds the weights of a custom module. {remedy}")
    try:
        return rebuild_module(record["module"]).eval()
    except UndescribedModuleError as error:
        raise InputError(f"{path} holds a custom module, and {error}. {remedy}") from error


def _published_domains(record: Record) -> dict[str, list[str]]:
    """SUR and URL store their command line, which names the domains but not their classes."""
    domains = record.get("args", {}).get("data.train", [])
    return {domain: [] for domain in (domains.split() if isinstance(domains, str) else domains)}
