"""Centred kernel alignment (Kornblith et al., 2019) of representations of the same samples."""

__lazy_modules__ = ["pandas"]

from collections.abc import Iterable, Sequence
from itertools import combinations_with_replacement, tee
from operator import add
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from fsslab.analysis.sample_axes import iterate_sample_rows
from fsslab.errors import InputError, require_choice
from fsslab.products import inner_products
from fsslab.runtime import exact


def cka(x: Any, y: Any, *, kernel: str = "linear", unbiased: bool = False) -> float:
    """Of two arrays or tensors whose rows are the same samples. Further axes are flattened.

    The usual estimator drifts towards 1 as features outnumber samples; the ``unbiased`` one does not.
    To compare two domains, whose images are unrelated, use ``domain_similarity``.
    """
    x, y = as_rows(x), as_rows(y)
    if len(x) != len(y):
        raise InputError(
            f"CKA pairs rows, and there are {len(x)} and {len(y)}. For unpaired sets, use `domain_similarity`."
        )
    y = y.to(x.device)
    if kernel == "linear" and not unbiased:
        return float(linear_cka(x, y)[0, 1])
    return float(alignment(*(centred(gram(_standardised(part), kernel), unbiased) for part in (x, y))))


def linear_cka(*sets: Tensor) -> Tensor:
    """Of every pair of (samples, features) sets: ‖XᵀY‖² = ⟨XXᵀ, YYᵀ⟩, from whichever side is smaller."""
    parts = [_standardised(rows) for rows in sets]
    hsic, widths = parts[0].new_empty(len(parts), len(parts)), [x.shape[1] for x in parts]
    by_features = 2 * len(parts[0]) > sum(widths) + max(widths)
    parts = parts if by_features else [gram(x, "linear").flatten() for x in parts]
    for (i, x), (j, y) in combinations_with_replacement(enumerate(parts), 2):
        hsic[i, j] = hsic[j, i] = (x.mT @ y).square().sum() if by_features else x @ y
    return _cosines(hsic)


def layer_cka(
    model: nn.Module,
    batches: Iterable[Any],
    layers: Sequence[str],
    other: nn.Module | None = None,
    other_layers: Sequence[str] | None = None,
    *,
    kernel: str = "linear",
    batch_axis: int | None = None,
) -> pd.DataFrame:
    """CKA of every pair of layers, of one model or of two, in memory that does not grow with the data.

    Unbiased HSIC estimates are summed over the batches (Nguyen et al., 2021), each of at least four samples.

    Args:
        model: The model whose ``layers`` are the rows of the result.
        batches: Inputs. Each is the model's one argument.
        layers: Module names. The sample axis of each output is detected, so it may be sequence-first.
        other: The model whose layers are the columns. By default ``model``.
        other_layers: The columns' module names. By default ``layers``.
        kernel: ``linear`` or ``rbf``.
        batch_axis: The sample axis of the inputs. By default 0, or 1 if the layers mix the entries of axis 0.

    Returns:
        A (len(layers), len(other_layers)) table. A layer that is constant over the samples has CKA 0 with every layer.
    """
    columns = list(other_layers or layers)
    if other is None:
        names = list(dict.fromkeys([*layers, *columns]))
        passes = iterate_sample_rows(model, batches, names, batch_axis)
        row_indices, column_indices = ([names.index(name) for name in axis] for axis in (layers, columns))
    else:
        names = [*layers, *columns]
        batches, other_batches = tee(batches)
        rows = iterate_sample_rows(model, batches, layers, batch_axis)
        passes = map(add, rows, iterate_sample_rows(other, other_batches, columns, batch_axis))
        row_indices = list(range(len(layers)))
        column_indices = list(range(len(layers), len(names)))
    total = None
    for outputs in passes:
        kernels = torch.stack([_compute_centred_kernel(output, kernel).flatten() for output in outputs])
        hsic = kernels @ kernels.mT / (len(outputs[0]) - 3)
        total = hsic if total is None else total + hsic
    if total is None:
        raise InputError("There are no batches. Give at least one.")
    total = total.cpu()
    for name, is_finite in zip(names, total.diagonal().isfinite(), strict=True):
        if not is_finite:
            raise InputError(f"The layer {name!r} has non-finite activations. Check `batches` and the weights.")
    return pd.DataFrame(_cosines(total).numpy()[row_indices][:, column_indices], list(layers), columns)


def _compute_centred_kernel(rows: Tensor, kernel: str) -> Tensor:
    """Return the U-centred kernel matrix of ``rows``. It is exactly zero if they differ only by rounding error."""
    differences = rows - rows[0]
    is_constant = (differences.abs().amax(0) <= 4 * torch.finfo(rows.dtype).eps * rows[0].abs()).all()
    return centred(exact(gram(differences.sub_(differences.mean(0)), kernel)), unbiased=True) * ~is_constant


def as_rows(values: Any) -> Tensor:
    """(samples, features) in float64."""
    rows = exact(values.detach()) if torch.is_tensor(values) else torch.from_numpy(np.array(values, float))
    if rows.ndim == 0 or len(rows) < 2 or not rows.numel() or not torch.stack(rows.aminmax()).isfinite().all():
        raise InputError("Features need at least two rows, all of finite numbers. Give one row for each sample.")
    return rows.reshape(len(rows), -1)


def gram(rows: Tensor, kernel: str) -> Tensor:
    """``linear``, or ``rbf``: exp(−D/2m) for squared distances D, whose non-zero median m is held constant."""
    require_choice("kernel", kernel, ("linear", "rbf"))
    products = inner_products(rows, rows)
    if kernel == "linear":
        return products
    distances = products.diagonal()[:, None] + products.diagonal() - 2 * products
    apart = distances.detach().where(distances > 0, torch.nan).flatten()
    median = apart.nanmedian(0).values.nan_to_num(1)  # with no axis, CUDA's host would wait
    return (-distances / (2 * median)).exp()


def centred(kernel: Tensor, unbiased: bool = False) -> Tensor:
    """HKH, or the U-centring (Székely and Rizzo, 2014) whose inner products give unbiased HSIC."""
    if not unbiased:
        return kernel - kernel.mean(0) - kernel.mean(1, keepdim=True) + kernel.mean()
    if (n := len(kernel)) < 4:
        raise InputError(f"Unbiased CKA needs four samples at a time, and there are {n}. Use larger batches.")
    kernel = kernel.clone().fill_diagonal_(0)
    sums = kernel.sum(0) / (n - 2)
    return (kernel - sums - sums[:, None] + sums.sum() / (n - 1)).fill_diagonal_(0)


def alignment(a: Tensor, b: Tensor) -> Tensor:
    """The cosine of two centred kernels."""
    return (a * b).sum() * (a.square().sum().clamp(min=1e-12) * b.square().sum().clamp(min=1e-12)).rsqrt()


def _standardised(rows: Tensor) -> Tensor:
    """Centred, and scaled so that no product overflows."""
    shifted = rows - rows[0]
    low, high = shifted.aminmax()
    if low == high:
        raise InputError("All rows of one input are equal, so CKA is undefined. Give samples that differ.")
    return shifted.sub_(shifted.mean(0)).div_(high - low)


def _cosines(products: Tensor) -> Tensor:
    scale = products.diagonal().rsqrt().nan_to_num(nan=torch.nan, posinf=0)
    return products * scale * scale[:, None]
