"""Runs an fsslab command with bfloat16's rounding on a processor that lacks it: for scores, never for times.

As on hardware, products read bfloat16, add up in float32 and are rounded once. Fused attention there rounds its
weights too, which this does not. All other operations are PyTorch's own bfloat16 ones.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from fsslab.cli import main

aten = torch.ops.aten
_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu
_PRODUCTS = {aten.convolution, aten.convolution_backward, aten.mm, aten.addmm, aten.bmm, _ATTENTION}


class Emulated(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), options=None):
        options = dict(options or {})
        if op.overloadpacket not in _PRODUCTS or args[0].dtype != torch.bfloat16:
            return op(*args, **options)
        out = options.pop("out", None)
        wide = op.overloadpacket(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **options)
        if op.overloadpacket is _ATTENTION:
            return wide[0].bfloat16(), wide[1]
        return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, wide) if out is None else out.copy_(wide)


if __name__ == "__main__":
    with Emulated():
        main()
