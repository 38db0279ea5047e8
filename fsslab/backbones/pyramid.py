"""A frozen ResNet read at every block, as HSNet reads it."""

from collections import defaultdict
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fsslab.backbones.frozen import freeze, is_resnet, remove_output_activation, stages, stem
from fsslab.backbones.pretrained import create_network, load_weights, normalise, statistics
from fsslab.errors import InputError
from fsslab.graphs import Replay
from fsslab.runtime import Runtime, upload
from fsslab.storage.hashing import tensors_digest

Pyramid = list[Tensor]
"""One ([batch,] taps, height, width, channels) tensor for each of stages 2, 3 and 4, finest first."""


class PyramidBackbone:
    """Taps each block of stages 2-4 after its residual sum and before its ReLU.

    It is no ``nn.Module``, so it stays out of the parameters and checkpoints of a model that uses it.
    """

    def __init__(self, name: str, runtime: Runtime, weights: dict[str, Tensor] | None = None) -> None:
        network: Any = create_network(name, pretrained=not weights)
        if not is_resnet(network):
            raise InputError(f"The backbone {name!r} is no ResNet. Give one such as 'resnet50.tv_in1k'.")
        if weights:
            load_weights(network, weights, "The checkpoint's backbone", name)
        self.name, self.runtime = name, runtime
        self.fingerprint = tensors_digest(dict(network.named_parameters()))
        self.shallow_width, *self.widths = (stage["num_chs"] for stage in network.feature_info[1:])
        self._statistics = statistics(network)
        self.identity = name, self.fingerprint, tensors_digest(dict(network.named_buffers())), runtime.record
        first, *self._tapped = stages(freeze(network, runtime))
        self._lower = nn.Sequential(stem(network), first)
        self._replays: dict[int, Replay] = defaultdict(Replay)
        self.taps = [len(stage) for stage in self._tapped]
        if not all(remove_output_activation(block) for stage in self._tapped for block in stage):
            raise InputError(f"The ResNet {name!r} has unsupported blocks. Pass a `backbone` like 'resnet50.tv_in1k'.")

    def pyramid(self, pixels: np.ndarray | Tensor, levels: int = 3) -> Pyramid:
        """``lower`` and then ``upper``."""
        batch = upload(pixels, self.runtime.device)
        return self._replays[levels](lambda batch: self.upper(self.lower(batch), levels), batch)

    def lower(self, pixels: np.ndarray | Tensor, *, stem_only: bool = False) -> Tensor:
        """Return stage 1's output, or the stem's, for ([batch,] H, W, 3) bytes: ([batch,] 1, H/4, W/4, channels)."""
        batch = normalise(upload(pixels, self.runtime.device).reshape(-1, *pixels.shape[-3:]), *self._statistics)
        output = (self._lower[0] if stem_only else self._lower)(batch.to(self.runtime.dtype)).permute(0, 2, 3, 1)
        return output[:, None] if pixels.ndim == 4 else output

    def upper(self, shallow: Tensor, levels: int = 3) -> Pyramid:
        """Return the first ``levels`` levels of the pyramid from the result of ``lower``."""
        x = shallow.flatten(0, -4).permute(0, 3, 1, 2)
        pyramid = []
        for stage in self._tapped[:levels]:
            taps = []
            for block in stage:
                x = block(x)
                taps.append(x.permute(0, 2, 3, 1))
                x = x.relu()
            pyramid.append(torch.stack(taps, 1) if shallow.ndim == 5 else torch.cat(taps))
        return pyramid


@lru_cache(maxsize=2)
def stock_pyramid(name: str, runtime: Runtime) -> PyramidBackbone:
    """With timm's weights. Nothing changes a backbone, so every head on it shares one."""
    return PyramidBackbone(name, runtime)
