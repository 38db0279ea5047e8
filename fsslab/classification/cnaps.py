"""The heads of Simple CNAPS (Bateni et al., 2020) and Transductive CNAPS (Bateni et al., 2022).

The full methods also adapt their backbone with FiLM layers, so the heads alone do not give their published scores.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fsslab.backbones.embedder import Embedder
from fsslab.classification.method import OneBackbone, Predictor, Support


@dataclass
class Mahalanobis:
    """Logits are −(x − μ)ᵀQ⁻¹(x − μ), with Q = λΣ_class + (1 − λ)Σ_all + I and λ = k/(k + 1) for k shots."""

    means: Tensor
    factors: Tensor

    @classmethod
    def of(cls, embeddings: Tensor, weights: Tensor, *, unbiased: bool) -> "Mahalanobis":
        """``weights`` is (points, classes). One shot has no covariance; the public code gives it a spurious one."""
        shots = weights.sum(0)
        means = weights.mT @ embeddings / shots[:, None]
        centred = embeddings - means[:, None]
        divisors = (shots - 1).clamp(min=1) if unbiased else shots
        own = (centred * weights.mT[..., None]).mT @ centred / divisors[:, None, None]
        covariances = torch.lerp(embeddings.mT.cov(), own, (shots / (shots + 1))[:, None, None])
        covariances.diagonal(dim1=1, dim2=2).add_(1)
        return cls(means, torch.linalg.cholesky(covariances))

    def __call__(self, embeddings: Tensor) -> Tensor:
        distances = [
            torch.linalg.solve_triangular(factor, (embeddings - mean).mT, upper=False).square().sum(0)
            for mean, factor in zip(self.means, self.factors, strict=True)
        ]
        return -torch.stack(distances, dim=1)


@dataclass
class Transduction:
    """Refits two to four times with the queries weighted by their probabilities, until no label changes."""

    support: Tensor
    targets: Tensor

    def __call__(self, queries: Tensor) -> Tensor:
        points = torch.cat([self.support, queries])
        logits = Mahalanobis.of(self.support, self.targets, unbiased=False)(queries)
        for refit in range(1, 5):
            before = logits.argmax(1)
            logits = Mahalanobis.of(points, torch.cat([self.targets, logits.softmax(1)]), unbiased=False)(queries)
            if refit >= 2 and torch.equal(logits.argmax(1), before):
                break
        return logits


class SimpleCnapsHead(OneBackbone):
    name = "simple-cnaps-head"

    def _adapt(self, backbone: Embedder, support: Support) -> Predictor:
        return Predictor(backbone.embed, Mahalanobis.of(backbone.embed(support.images), support.targets, unbiased=True))


class TransductiveCnapsHead(OneBackbone):
    """An image's label depends on the other images that are passed to ``predict`` with it."""

    name = "transductive-cnaps-head"

    def _adapt(self, backbone: Embedder, support: Support) -> Predictor:
        return Predictor(backbone.embed, Transduction(backbone.embed(support.images), support.targets))
