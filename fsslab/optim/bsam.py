"""Bayesian SAM (Möllenhoff and Khan, 2023)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fsslab.errors import require_positive
from fsslab.optim.autocast import restrict_autocast
from fsslab.optim.passes import Loss, all_finite, snapshot
from fsslab.products import quick_products


class BayesianSAM:
    """Learns a Gaussian over the weights, with mean w and variance 1/(n·s). The model holds the mean.

    Each micro-batch is one of the method's parts, with its own noise and perturbation:

        g = ∇L(w + ξ/√(n·s)),   g′ = ∇L(w + ρg/s),   h = √s·|g|

    With g′ and h averaged over the parts, and δ = prior precision / n:

        m ← β₁m + (1 − β₁)(g′ + δw),   w ← w − η·m/s,   s ← β₂s + (1 − β₂)(h + γ + δ)

    As in the authors' code, BatchNorm's statistics advance in both passes of the first part alone.

    Args:
        samples: n, the size of the training set.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        lr: float,
        samples: int,
        rho: float = 0.01,
        prior_precision: float = 10.0,
        betas: tuple[float, float] = (0.9, 0.999),
        damping: float = 0.1,
        seed: int = 0,
    ) -> None:
        require_positive("rho", rho)
        self.model, self.samples, self.rho, self.betas, self.damping = model, samples, rho, betas, damping
        self.decay = prior_precision / samples
        self.parameters: list[Tensor] = [p for p in model.parameters() if p.requires_grad]
        self.param_groups: list[dict[str, Any]] = [{"params": self.parameters, "lr": lr}]
        self.momenta = [torch.zeros_like(p) for p in self.parameters]
        self.precisions = [torch.ones_like(p) for p in self.parameters]
        self.generator = torch.Generator(self.parameters[0].device).manual_seed(seed)

    @quick_products()
    def step(self, losses: Loss | Sequence[Loss]) -> Tensor:
        """Returns the sum of the losses at the sampled weights, or NaN if the step was skipped."""
        with restrict_autocast(losses, self.parameters[0].device) as losses:
            return self._run_step(losses)

    def _run_step(self, losses: Sequence[Loss]) -> Tensor:
        undo_buffers = snapshot(self.model.buffers())
        weights = [p.detach() for p in self.parameters]
        to_mean, deviations = snapshot(weights), torch._foreach_rsqrt(torch._foreach_mul(self.precisions, self.samples))
        slopes, sizes = ([torch.zeros_like(w) for w in weights] for _ in range(2))
        values = []
        try:
            for part, loss in enumerate(losses):
                torch._foreach_addcmul_(weights, deviations, [self._noise(deviation) for deviation in deviations])
                values.append((value := loss()).detach())
                gradients = self._gradients(value)
                to_mean()
                # A part's loss is its share of the batch's, and the perturbation needs the part's own mean.
                torch._foreach_addcdiv_(weights, gradients, self.precisions, self.rho * len(losses))
                torch._foreach_add_(sizes, torch._foreach_abs(gradients))
                torch._foreach_add_(slopes, self._gradients(loss()))
                to_mean()
                if part == 0:
                    keep_first_part = snapshot(self.model.buffers())
        except BaseException:
            to_mean()
            raise
        keep_first_part()
        finite, undo = all_finite(slopes + sizes), snapshot(self.parameters + self.momenta + self.precisions)
        with torch.no_grad():
            for w, m, s, slope, size in zip(self.parameters, self.momenta, self.precisions, slopes, sizes, strict=True):
                m.lerp_(slope.add_(w, alpha=self.decay), 1 - self.betas[0])
                w.addcdiv_(m, s, value=-self.param_groups[0]["lr"])
                s.lerp_(s.sqrt() * size + self.damping + self.decay, 1 - self.betas[1])
        undo(unless=finite)
        undo_buffers(unless=finite)
        return torch.stack(values).sum().where(finite, torch.nan)

    def state_dict(self) -> dict[str, Any]:
        return {
            "momenta": self.momenta,
            "precisions": self.precisions,
            "generator": self.generator.get_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        torch._foreach_copy_(self.momenta + self.precisions, state["momenta"] + state["precisions"])
        self.generator.set_state(state["generator"])

    def _gradients(self, loss: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(loss, self.parameters, materialize_grads=True)

    def _noise(self, like: Tensor) -> Tensor:
        """In the same memory layout, which keeps the sum with it vectorised."""
        noise = torch.randn(like.numel(), generator=self.generator, device=like.device, dtype=like.dtype)
        return noise.as_strided(like.shape, like.stride())
