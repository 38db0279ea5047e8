"""Where sharpness-aware minimisation looks for the worst nearby weights."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fsslab.errors import require_positive
from fsslab.kernels import on_onednn
from fsslab.optim.autocast import disable_autocast
from fsslab.products import inner_products, onednn_is_quicker
from fsslab.runtime import aside, exact

Offsets = Callable[[Sequence[Tensor]], list[Tensor]]
"""What to add to each parameter, given its gradient; all NaN if a gradient is not finite."""


class Perturbation(Protocol):
    parameters: list[Tensor]

    def prepare(self) -> Offsets:
        """Called before the first pass, so that work which needs only the weights can run beside it."""


class Ball:
    """SAM (Foret et al., 2021): ε = ρg/‖g‖, with one norm over all parameters.

    ``adaptive`` is ASAM (Kwon et al., 2021): ε = ρw²g/‖wg‖.
    """

    def __init__(self, parameters: Iterable[Tensor], rho: float, *, adaptive: bool = False) -> None:
        require_positive("rho", rho)
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.rho, self.adaptive = rho, adaptive

    def prepare(self) -> Offsets:
        return self._offsets

    def _offsets(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        if not self.adaptive:
            return _of_length(self.rho, gradients)
        scaled = _of_length(self.rho, torch._foreach_mul(list(gradients), self.parameters))
        return list(torch._foreach_mul(scaled, self.parameters))


class SingularValues:
    """SAM-SVN (Tong et al., 2025, equations 5-7): only the singular values of W = USVᵀ move.

    ∇L(S) = diag(UᵀGV) for the gradient G of W, ε = ρ∇L(S)/‖∇L(S)‖, and W moves by U·diag(ε)·Vᵀ.
    The paper does not say whether each matrix has its own norm; here they share one, as in SAM.
    """

    def __init__(self, matrices: Iterable[Tensor], rho: float) -> None:
        require_positive("rho", rho)
        self.parameters = list(matrices)
        self.rho = rho
        self._pending: list[Callable[[], tuple[Tensor, Tensor]]] = []

    def start_decomposition(self) -> None:
        """Start the next step's decompositions early. The weights must not change before that step."""
        matrices = [matrix.detach().flatten(1) for matrix in self.parameters]
        _load_linalg_library(matrices[0].device)
        self._pending = [aside(partial(_singular_vectors, matrix), matrix.device) for matrix in matrices]

    def prepare(self) -> Offsets:
        if not self._pending:
            self.start_decomposition()
        decompositions = self._pending
        self._pending = []
        return lambda gradients: self._offsets([collect() for collect in decompositions], gradients)

    def _offsets(self, bases: list[tuple[Tensor, Tensor]], gradients: Sequence[Tensor]) -> list[Tensor]:
        slopes = [
            (u * inner_products(gradient.flatten(1), v.mT)).sum(0)
            for (u, v), gradient in zip(bases, gradients, strict=True)
        ]
        return [
            inner_products(u * epsilon, v).view_as(gradient)
            for (u, v), epsilon, gradient in zip(bases, _of_length(self.rho, slopes), gradients, strict=True)
        ]


@cache
def _load_linalg_library(device: torch.device) -> None:
    """PyTorch loads its CUDA solvers on first use, and raises if two threads trigger that at once."""
    if device.type == "cuda":
        torch.linalg.eigh(torch.eye(2, device=device))


def _singular_vectors(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """U and V, from the eigenvectors of WᵀW. In float64 these are as exact as a float32 SVD, and suit a GPU better."""
    if len(matrix) < matrix.shape[1]:
        return _singular_vectors(matrix.mT)[::-1]
    wide = exact(matrix)
    if on_onednn(matrix) and onednn_is_quicker():  # where MKL is slow, NumPy's library is not
        v = torch.from_numpy(np.linalg.eigh(wide.numpy().T @ wide.numpy()).eigenvectors).to(matrix)
    else:
        v = torch.linalg.eigh(wide.mT @ wide).eigenvectors.to(matrix)
    with disable_autocast(matrix.device):
        return F.normalize(inner_products(matrix, v.mT), dim=0), v


def _of_length(length: float, parts: Sequence[Tensor]) -> list[Tensor]:
    norm = torch.nn.utils.get_total_norm(parts).nan_to_num(nan=torch.nan, posinf=torch.nan)
    return list(torch._foreach_mul(list(parts), length / (norm + 1e-12)))
