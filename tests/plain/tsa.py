"""TSA as its equations read: each adapter is a second operation, and the whole network runs at every step."""

import copy
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import nn


class Adapted(nn.Module):
    def __init__(self, conv, form):
        super().__init__()
        self.conv, self.serial = conv, form.startswith("serial")
        outputs, inputs = conv.out_channels, conv.out_channels if self.serial else conv.in_channels
        self.matrix = form.endswith("matrix") or inputs != outputs
        start = torch.eye(outputs, inputs)[:, :, None, None] if self.matrix else torch.ones(outputs, 1, 1)
        self.alpha = nn.Parameter(start if self.serial else 1e-4 * start)
        self.beta = nn.Parameter(torch.zeros(outputs, 1, 1)) if self.serial else None

    def forward(self, x):
        y = self.conv(x)
        if self.serial:
            return (F.conv2d(y, self.alpha) if self.matrix else y * self.alpha) + self.beta
        return y + (F.conv2d(x, self.alpha, stride=self.conv.stride) if self.matrix else x * self.alpha)


def centroid_logits(support, labels, queries):
    centroids = torch.stack([support[labels == label].mean(0) for label in range(int(labels.max()) + 1)])
    return 10 * F.cosine_similarity(queries[:, None], centroids[None], dim=-1, eps=1e-30)


def tsa(resnet, support, labels, queries, form="residual-matrix", steps=40, rates=(0.5, 1.0), autocast=nullcontext):
    """The support loss before each step, and the queries' logits. The network's passes run under ``autocast()``."""
    network = copy.deepcopy(resnet).eval().requires_grad_(False)
    for stage in (network.layer1, network.layer2, network.layer3, network.layer4):
        for unit in stage:
            for name, layer in unit.named_children():
                if isinstance(layer, nn.Conv2d) and layer.kernel_size == (3, 3):
                    setattr(unit, name, Adapted(layer, form))
    network.to(support.device)
    alignment = torch.eye(network.num_features, device=support.device, requires_grad=True)
    adapters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    adadelta = torch.optim.Adadelta([{"params": adapters, "lr": rates[0]}, {"params": [alignment], "lr": rates[1]}])
    losses = []

    def embed(images):
        with autocast():
            features = network(images)
        return features.float() @ alignment.T

    for _ in range(steps):
        adadelta.zero_grad()
        features = embed(support)
        loss = F.cross_entropy(centroid_logits(features, labels, features), labels)
        loss.backward()
        adadelta.step()
        losses.append(loss.detach())
    with torch.no_grad():
        return list(map(float, losses)), centroid_logits(embed(support), labels, embed(queries))
