"""Adapters as data: the positions, designs and connections of the DFN paper's section 2."""

import copy
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fsslab.errors import InputError, call_with_options, require_choice, require_count
from fsslab.products import inner_products

INITIALISERS: dict[str, Any] = {
    "kaiming": nn.init.kaiming_normal_,
    "xavier": nn.init.xavier_normal_,
    "gaussian": lambda weight: nn.init.normal_(weight, std=0.01),
    "zero": nn.init.zeros_,
}
"""Fresh starts. The first three are Table 9's, which names them and gives no scales."""


@dataclass(frozen=True)
class AdapterSpec:
    """Where adapters sit and what they are. The defaults are the DFN.

    Attributes:
        position: ``shallow`` is after the backbone's stage 1; ``deep`` is on the taps of stages 2-4, one
            adapter a stage; ``decoder`` is between encoder and decoder.
        design: ``conv`` is a bias-free 1×1 convolution, and ``lora`` a product of two through ``rank`` channels.
        connection: ``residual`` gives f + Wf, and ``serial`` gives Wf.
    """

    position: str = "deep"
    design: str = "conv"
    connection: str = "residual"
    rank: int = 16

    def __post_init__(self) -> None:
        require_choice("adapter position", self.position, ("shallow", "deep", "decoder"))
        require_choice("adapter design", self.design, ("conv", "lora"))
        require_choice("adapter connection", self.connection, ("residual", "serial"))
        require_count("rank", self.rank)

    @classmethod
    def parse(cls, value: "AdapterSpec | dict[str, Any] | str | None") -> "AdapterSpec | None":
        """From ``"dfn"``, ``"none"``, ``"position,design,connection"`` or a dictionary of fields."""
        if value is None or value == "none":
            return None
        if isinstance(value, dict):
            return call_with_options(cls, value)
        if isinstance(value, str):
            words = [] if value == "dfn" else [word.strip() for word in value.split(",")]
            if len(words) > 3:
                raise InputError(f"The adapter {value!r} is too long. Write position,design,connection.")
            return call_with_options(cls, dict(zip(("position", "design", "connection"), words, strict=False)))
        return value


class Adapter(nn.Module):
    """A linear map of the last axis, with PyTorch's default initialisation."""

    def __init__(self, width: int, spec: AdapterSpec) -> None:
        super().__init__()
        shapes = [(width, width)] if spec.design == "conv" else [(width, spec.rank), (spec.rank, width)]
        self.factors = nn.ParameterList(nn.Linear(*shape, bias=False).weight for shape in shapes)
        self.residual = spec.connection == "residual"

    def forward(self, features: Tensor) -> Tensor:
        """Adapt (..., channels) features. If the factors are stacked, the first axis lists each episode in turn."""
        x = features
        for factor in self.factors:
            rows = x.reshape(len(factor), -1, x.shape[-1]) if factor.ndim == 3 else x
            x = inner_products(rows, factor).view(*features.shape[:-1], -1)
        return x + features if self.residual else x


def copy_adapters(adapters: nn.ModuleList, episode_count: int) -> nn.ModuleList:
    """Return a copy of ``adapters``. For several episodes, each factor is stacked to (episodes, outputs, inputs)."""
    copies = copy.deepcopy(adapters)
    if episode_count > 1:
        for factors in (module for module in copies.modules() if isinstance(module, nn.ParameterList)):
            for index, factor in enumerate(factors):
                factors[index] = nn.Parameter(factor.detach().repeat(episode_count, 1, 1), requires_grad=False)
    return copies
