"""The Hessian of a loss: its trace and its largest eigenvalues, with error bars."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fsslab.analysis.dependence import BatchLoss
from fsslab.analysis.layers import quicken_second_derivatives
from fsslab.analysis.objective import Objective
from fsslab.errors import InputError, require_count, require_positive
from fsslab.estimates import Estimate, sample_mean
from fsslab.products import quick_products


class Eigenvalue(NamedTuple):
    """One of the largest eigenvalues.

    Attributes:
        residual: ‖Hv − λv‖. On these batches, a true eigenvalue lies within it of ``value``.
        error: The standard error of vᵀHv over the batches: how far other data might move it. NaN for one batch.
    """

    value: float
    residual: float
    error: float
    converged: bool


@quick_products()
def hessian_trace(
    model: nn.Module,
    loss: BatchLoss,
    batches: Iterable[Any],
    *,
    parameters: Sequence[str] | None = None,
    probes: int = 100,
    seed: int = 0,
) -> Estimate:
    """Hutchinson's estimate: the mean of vᵀHv over random ±1 vectors. Its error is that of the probes."""
    require_count("probes", probes)
    objective = Objective(model, loss, batches, parameters)
    quicken_second_derivatives(objective.model)
    values = objective.weights[0].new_zeros(probes)
    for share, gradient in zip(objective.shares, _compute_gradients(objective), strict=True):
        noises = objective.noises(seed)
        for i in range(probes):
            probe = [part.sign_() for part in next(noises)]
            pieces = zip(probe, _product(objective, gradient, probe), strict=True)
            values[i] += share * torch.stack([product.mul(v).sum() for v, product in pieces]).sum()
    return sample_mean(values.tolist())


@quick_products()
def top_eigenvalues(
    model: nn.Module,
    loss: BatchLoss,
    batches: Iterable[Any],
    *,
    count: int = 1,
    parameters: Sequence[str] | None = None,
    tolerance: float = 1e-2,
    steps: int = 60,
    seed: int = 0,
) -> list[Eigenvalue]:
    """The largest in value, not in magnitude, by Lanczos iteration until each residual is under ``tolerance``·|λ|.

    It keeps one vector of the weights' size for each of at most ``steps`` steps.
    """
    require_count("count", count)
    require_count("steps", steps, least=count)
    require_positive("tolerance", tolerance)
    objective = Objective(model, loss, batches, parameters)
    quicken_second_derivatives(objective.model)
    shares = torch.tensor(objective.shares, dtype=torch.float64)
    vector = _flat(next(objective.noises(seed)))
    remainder, drifting = _length(vector), False
    basis: list[Tensor] = []
    kept = list(_compute_gradients(objective)) if len(shares) == 1 else None  # more graphs would grow with the data
    # Each batch's Hessian in the Lanczos basis. Their weighted sum is the tridiagonal matrix.
    projected = torch.zeros(len(shares), steps, steps, dtype=torch.float64)
    for step in range(min(steps, len(vector))):
        basis.append(vector.div_(remainder))
        first, columns = max(step - 1, 0) if kept else 0, []  # one batch's own matrix is tridiagonal
        pieces = vector.split([weight.numel() for weight in objective.weights])
        gradients = kept or _compute_gradients(objective)
        for i, product in enumerate(_flat(_product(objective, gradient, pieces)) for gradient in gradients):
            columns.append(torch.stack([b @ product for b in basis[first:]]))
            vector = vector.add_(product, alpha=objective.shares[i]) if i else product.mul_(objective.shares[0])
        projected[:, step, first : step + 1] = projected[:, first : step + 1, step] = torch.stack(columns).cpu()
        for j in range(max(step - 1, 0), step + 1):
            vector.sub_(basis[j], alpha=float(shares @ projected[:, step, j]))
        blocks, remainder = projected[:, : step + 1, : step + 1], _length(vector)
        values, vectors = (part.flip(-1) for part in torch.linalg.eigh(torch.tensordot(shares, blocks, 1)))
        # Rounding spoils orthogonality only as Ritz values converge (Paige, 1971).
        if drifting := drifting or bool(remainder * vectors[-1].abs().min() <= 0.01 * values.abs().max()):
            for earlier in basis:
                vector.addcmul_(earlier, earlier @ vector, value=-1)
            remainder = _length(vector)
        values, vectors = values[:count], vectors[:, :count]
        residuals = remainder * vectors[-1].abs()
        converged = residuals <= tolerance * values.abs()
        if (len(values) == count and converged.all()) or not remainder:
            break
    by_batch = torch.einsum("ik,bij,jk->kb", vectors, blocks, vectors)
    return [
        Eigenvalue(float(value), float(residual), sample_mean(spread.numpy()).error, bool(done))
        for value, residual, spread, done in zip(values, residuals, by_batch, converged, strict=True)
    ]


def _compute_gradients(objective: Objective) -> Iterator[Sequence[Tensor | None]]:
    """Yield each batch's differentiable gradient, with None for a weight that autograd does not reach."""
    has_gradient = False
    for batch in objective.batches:
        gradient = _compute_gradient(objective, batch)
        has_gradient = has_gradient or any(tensor is not None for tensor in gradient)
        yield gradient
    if not has_gradient and not objective.are_weights_unused():
        raise InputError(
            "`loss` does not depend differentiably on `parameters`, so its Hessian cannot be computed. "
            "Remove `torch.no_grad`, `detach`, `item` and `argmax` from between them."
        )


@torch.enable_grad()
def _compute_gradient(objective: Objective, batch: Any) -> Sequence[Tensor | None]:
    weights = [weight.requires_grad_() for weight in objective.weights]
    with sdpa_kernel(SDPBackend.MATH):  # fused attention has no second derivative
        loss = objective.loss(objective.model, batch)
    if not getattr(loss, "requires_grad", False):
        return [None] * len(weights)
    return torch.autograd.grad(loss, weights, create_graph=True, allow_unused=True)


def _product(objective: Objective, gradient: Sequence[Tensor | None], vector: Sequence[Tensor]) -> Sequence[Tensor]:
    pairs = [(g, v.view_as(g)) for g, v in zip(gradient, vector, strict=True) if g is not None and g.requires_grad]
    if not pairs:  # the loss is constant or linear in the weights
        return [torch.zeros_like(weight) for weight in objective.weights]
    outputs, directions = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, objective.weights, directions, retain_graph=True, materialize_grads=True)


def _length(vector: Tensor) -> float:
    """The CPU's ``norm`` of millions of float32 numbers is off in the fourth digit."""
    return float(vector @ vector) ** 0.5


def _flat(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.flatten() for part in parts])
