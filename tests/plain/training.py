"""b-SAM, LoRA and URL's distillation loss, as their equations read."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize


class BSAM:
    def __init__(self, model, lr, samples, rho=0.01, prior_precision=10, seed=0):
        self.weights, self.lr, self.samples, self.rho = list(model.parameters()), lr, samples, rho
        self.momenta, self.precisions = ([torch.full_like(w, start) for w in self.weights] for start in (0, 1))
        self.decay, self.noise = prior_precision / samples, torch.Generator(self.weights[0].device).manual_seed(seed)

    def step(self, losses):
        """Each loss is its own part's mean."""
        means = [w.detach().clone() for w in self.weights]
        slopes, sizes = ([torch.zeros_like(w) for w in means] for _ in range(2))

        def gradients(loss, offsets):
            for w, mean, offset in zip(self.weights, means, offsets, strict=True):
                w.data = mean + offset
            return torch.autograd.grad(loss(), self.weights)

        for loss in losses:
            noise = (s.new_empty(s.shape).normal_(generator=self.noise) for s in self.precisions)
            first = gradients(
                loss, (x / (self.samples * s).sqrt() for x, s in zip(noise, self.precisions, strict=True))
            )
            second = gradients(loss, (self.rho * g / s for g, s in zip(first, self.precisions, strict=True)))
            for slope, size, g, h, s in zip(slopes, sizes, first, second, self.precisions, strict=True):
                slope += h / len(losses)
                size += s.sqrt() * g.abs() / len(losses)
        for w, mean, m, s, slope, size in zip(
            self.weights, means, self.momenta, self.precisions, slopes, sizes, strict=True
        ):
            m.lerp_(slope + self.decay * mean, 0.1)
            w.data = mean - self.lr * m / s
            s.lerp_(size + 0.1 + self.decay, 0.001)


class LowRank(nn.Module):
    def __init__(self, conv, rank):
        super().__init__()
        (outputs, inputs, k, _), self.rank = conv.weight.shape, rank
        self.down = nn.Linear(inputs * k, rank * k).weight
        self.up = nn.Parameter(torch.zeros(outputs * k, rank * k))

    def forward(self, weight):
        return weight + (self.up @ self.down).view_as(weight) / self.rank


def lora(network, rank):
    for conv in [module for module in network.requires_grad_(False).modules() if isinstance(module, nn.Conv2d)]:
        parametrize.register_parametrization(conv, "weight", LowRank(conv, rank))
    return network


def kernel(features):
    unit = F.normalize(features)
    distances = (unit[:, None] - unit).square().sum(2)
    centring = torch.eye(len(unit), device=unit.device) - 1 / len(unit)
    return centring @ (-distances / (2 * distances[distances > 0].median().detach())).exp() @ centring


def distillation(logits, features, taught_logits, taught_features):
    divergence = F.kl_div((logits / 4).log_softmax(1), (taught_logits / 4).softmax(1), reduction="batchmean")
    return 16 * divergence + 1 - F.cosine_similarity(kernel(features).flatten(), kernel(taught_features).flatten(), 0)
