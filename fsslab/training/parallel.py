"""A job's step under DistributedDataParallel. Each rank has its share of the batch."""

from collections.abc import Sequence
from functools import partial

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fsslab import ranks
from fsslab.graphs import Caller
from fsslab.optim import SAM
from fsslab.optim.passes import Loss


class Parallel:
    """Steps ``optimiser``, whose first pass stays on each rank."""

    def __init__(self, optimiser: SAM) -> None:
        caller = Caller(optimiser.model)  # DDP watches only `forward`
        self.model = DistributedDataParallel(caller, broadcast_buffers=False, find_unused_parameters=True)
        self.optimiser, optimiser.model = optimiser, self.model

    def step(self, losses: Sequence[Loss]) -> Tensor:
        total = self.optimiser.step([partial(self.model, _times_ranks, loss) for loss in losses])
        dist.all_reduce(total)
        return total / ranks.size()


def _times_ranks(loss: Loss) -> Tensor:
    """DDP takes the mean of the ranks' gradients, and shares add up."""
    return loss() * ranks.size()


def adopt_first_ranks_buffers(model: nn.Module) -> None:
    for buffer in model.buffers() if ranks.size() > 1 else ():
        dist.broadcast(buffer, 0)
