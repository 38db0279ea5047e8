"""The prompted transformer, with an optional DFN on its output."""

__lazy_modules__ = ["timm.models"]

import copy
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from timm.models import VisionTransformer
from torch import Tensor, nn

from fsslab.backbones.frozen import quicken_transformer
from fsslab.backbones.pretrained import load_weights, normalise, statistics
from fsslab.backbones.transformers import create_transformer
from fsslab.errors import InputError
from fsslab.runtime import Runtime, seeded, upload
from fsslab.segmentation.adapters import Adapter, AdapterSpec
from fsslab.segmentation.fptrans.regions import REGIONS, pooling
from fsslab.storage import PathLike, Record, load_tensors, save_tensors

PAPER_TRANSFORMER, PAPER_SIDE = "vit_base_patch16_384.augreg_in1k", 480
_BLOCKS, _TOKENS_A_PROMPT, _BANK, _HIDDEN, _SCALE = 10, 12, 15, 256, 20


class Transformer(nn.Module):
    """All of it trains, but for a second, frozen encoder that makes the prompts and is not stored."""

    def __init__(self, backbone: str, side: int, shots: int, spec: AdapterSpec | None, runtime: Runtime) -> None:
        super().__init__()
        self.encoder: Any = create_transformer(backbone, side)
        if not isinstance(self.encoder, VisionTransformer):
            raise InputError(
                f"FPTrans inserts prompt tokens, so `backbone` must have absolute position embeddings and timm's "
                f"standard blocks, like {PAPER_TRANSFORMER!r}; got {backbone!r}."
            )
        self.encoder.blocks = self.encoder.blocks[:_BLOCKS]
        vars(self)["prompter"] = copy.deepcopy(self.encoder).requires_grad_(False).to(runtime.device)
        self.side, self.cells, self.runtime = side, self.encoder.patch_embed.grid_size[0], runtime
        self.record = {"backbone": backbone, "image_size": side, "shots": shots, "adapter": spec and asdict(spec)}
        if not isinstance(self.encoder.norm_pre, nn.Identity):
            self.record["norm_pre"] = True
        width = self.encoder.embed_dim
        self.bank = nn.Parameter(0.02 * torch.randn(_BANK * (1 + REGIONS * shots), _TOKENS_A_PROMPT, width))
        self.upsampler = nn.Sequential(
            *(nn.Conv2d(width, _HIDDEN, 1), nn.ReLU(), nn.Dropout2d(0.1)),
            *(nn.ConvTranspose2d(_HIDDEN, _HIDDEN, 2, 2), nn.ReLU(), nn.Dropout2d(0.1)),
            nn.Conv2d(_HIDDEN, width, 1),
        )
        self.adapters = nn.Sequential(*([Adapter(width, spec)] if spec else []))
        self.to(runtime.device)

    def encode(self, images: np.ndarray, masks: np.ndarray, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        """(episodes, 1 + shots, cells, cells, width) features, the query's first; and the prompts as they come out.

        ``images`` is (episodes, 1 + shots, side, side, 3) bytes, and ``masks`` has the supports' alone.
        """
        episodes, count = images.shape[:2]
        device, special = self.runtime.device, self.encoder.num_prefix_tokens
        batch = normalise(upload(images, device).flatten(0, 1), *statistics(self.encoder))
        with self.runtime.autocast():
            frozen = vars(self)["prompter"].forward_features(batch.unflatten(0, (-1, count))[:, 1:].flatten(0, 1))
            means = self._pooling(masks, self.cells, random) @ frozen[:, special:].reshape(
                episodes, -1, frozen.shape[2]
            )
            wanted = means.shape[0] * means.shape[1]
            entries = random.choice(len(self.bank), means.shape[:2], replace=wanted > len(self.bank))
            prompts = (means[:, :, None] + self.bank[upload(entries, device)]).flatten(1, 2)
            tokens = self.encoder._pos_embed(self.encoder.patch_embed(batch))
            if self.record.get("norm_pre"):
                tokens = self.encoder.norm_pre(tokens)
            tokens = tokens.unflatten(0, (episodes, count))
            shared, patches = torch.cat([tokens[:, 0, :special], prompts], 1), tokens[:, :, special:]
            for block in self.encoder.blocks:
                out = block(torch.cat([shared[:, None].expand(-1, count, -1, -1), patches], 2).flatten(0, 1))
                together, patches = out.unflatten(0, (episodes, count)).split([shared.shape[1], self.cells**2], 2)
                shared = together.mean(1)
            features = self.encoder.norm(patches).unflatten(2, (self.cells, self.cells))
        return features.float(), shared[:, special:].float()

    def upsample(self, features: Tensor, adapters: nn.Module | None = None) -> Tensor:
        """(..., h, w, width) through the DFN, then to (..., 2h, 2w, width)."""
        maps = (self.adapters if adapters is None else adapters)(features).flatten(0, -4).movedim(3, 1)
        maps = F.interpolate(maps, scale_factor=2, mode="bilinear", align_corners=True) + self.upsampler(maps)
        return maps.movedim(1, 3).unflatten(0, features.shape[:-3])

    def proxies(self, supports: Tensor, masks: np.ndarray, random: np.random.Generator) -> Tensor:
        """(episodes, 1 + 5·shots, width) from upsampled support features. The foreground's comes first."""
        return self._pooling(masks, 2 * self.cells, random) @ supports.flatten(1, 3)

    def prompt_proxies(self, prompts: Tensor) -> Tensor:
        """For training: the foreground's tokens averaged, and the background's in five equal runs."""
        background = prompts[:, _TOKENS_A_PROMPT:].unflatten(1, (REGIONS, -1)).mean(2)
        means = torch.cat([prompts[:, :_TOKENS_A_PROMPT].mean(1, keepdim=True), background], 1)
        return self.upsample(means[:, :, None, None])[:, :, 0, 0]

    def save(self, path: PathLike, training: Record, *, half: bool) -> None:
        save_tensors(path, "transformer", self.state_dict(), self.record | {"training": training}, half=half)

    def _pooling(self, masks: np.ndarray, side: int, random: np.random.Generator) -> Tensor:
        return upload(torch.stack([pooling(own, side, random) for own in masks]), self.runtime.device)


def margins(features: Tensor, proxies: Tensor, size: Any) -> Tensor:
    """(episodes, *size) logits: 20 times the cosine to the foreground's proxy, less that to the nearest other."""
    cosines = torch.einsum("bhwc,bpc->bphw", F.normalize(features, dim=3), F.normalize(proxies, dim=2))
    coarse = _SCALE * (cosines[:, :1] - cosines[:, 1:].amax(1, keepdim=True))
    return F.interpolate(coarse, size, mode="bilinear", align_corners=True)[:, 0]


def load_transformer(path: PathLike, runtime: Runtime) -> tuple[Transformer, Record]:
    weights, record = load_tensors(path, "transformer")
    if "shots" not in record:
        raise InputError(f"{path} is no FPTrans of fsslab's. Train one with `fsslab train --method fptrans`.")
    with seeded(0):
        spec = AdapterSpec.parse(record["adapter"])
        network = Transformer(record["backbone"], record["image_size"], record["shots"], spec, runtime)
    load_weights(network, weights, path, "FPTrans")
    if "norm_pre" not in record:  # the checkpoint was trained without that layer
        network.record.pop("norm_pre", None)
    for encoder in (network.encoder, vars(network)["prompter"]):
        quicken_transformer(encoder, runtime)
    return network.eval().requires_grad_(False), record
