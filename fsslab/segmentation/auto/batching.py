"""Moving batches of queries between the host and the device."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fsslab.runtime import upload


def upload_images(images: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """Stack uint8 arrays of one shape on ``device``, with one copy on the host and no synchronisation."""
    stacked = torch.empty((len(images), *images[0].shape), dtype=torch.uint8, pin_memory=device.type == "cuda")
    np.stack(images, out=stacked.numpy())
    return upload(stacked, device)


def start_download(tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
    """Queue copies of ``tensors`` to the host, and return a function that waits for those copies only.

    On CUDA the arrays are views of page-locked memory, so they should not be stored.
    """
    if not tensors[0].is_cuda:
        return lambda: [tensor.cpu().numpy() for tensor in tensors]
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    event = torch.cuda.current_stream(tensors[0].device).record_event()

    def wait_for_arrays() -> list[np.ndarray]:
        event.synchronize()
        return [copy.numpy() for copy in copies]

    return wait_for_arrays
