"""The classifiers on frozen features, as their equations read. Features are (images, backbones, width)."""

import torch
import torch.nn.functional as F

from tests.plain.tsa import centroid_logits


def adapted(transform, parameter, lr, steps, support, labels, queries):
    adadelta = torch.optim.Adadelta([parameter.requires_grad_()], lr)
    for _ in range(steps):
        features = transform(support)
        adadelta.zero_grad()
        F.cross_entropy(centroid_logits(features, labels, features), labels).backward()
        adadelta.step()
    return centroid_logits(transform(support), labels, transform(queries)).detach()


def pa(support, labels, queries, steps=40):
    matrix = torch.eye(support.shape[2], device=support.device)
    return adapted(lambda x: x[:, 0] @ matrix.T, matrix, 1.0, steps, support, labels, queries)


def sur(support, labels, queries, steps=40):
    lambdas, lr = support.new_zeros(support.shape[1], 1), 3000 / len(labels.unique())
    support, queries = F.normalize(support, dim=2), F.normalize(queries, dim=2)
    return adapted(lambda x: (x * lambdas.sigmoid()).flatten(1), lambdas, lr, steps, support, labels, queries)


def urt_weights(attention, support, labels):
    """(heads, backbones), from unit features and the layers of fsslab's ``Attention``."""
    means = torch.stack([support[labels == label].mean(0) for label in labels.unique()])
    heads = zip(attention.query(means.flatten(1)).chunk(2, 1), attention.key(means).chunk(2, 2), strict=True)
    return torch.stack([((k @ q[..., None])[..., 0] / means.shape[2] ** 0.5).softmax(1).mean(0) for q, k in heads])


def urt(support, labels, queries, attention):
    support, queries = F.normalize(support, dim=2), F.normalize(queries, dim=2)
    weights = urt_weights(attention, support, labels)
    support, queries = (torch.cat([(x * head[:, None]).sum(1) for head in weights], 1) for x in (support, queries))
    return attention.scale / 10 * centroid_logits(support, labels, queries)


def mahalanobis(points, weights, queries, correction):
    logits, whole, identity = [], points.T.cov(), torch.eye(points.shape[1]).to(points)
    for w in weights.T:
        k, mean = w.sum(), w @ points / w.sum()
        own = (w * (points - mean).T) @ (points - mean) / (k - correction).clamp(min=1)
        inverse = torch.inverse(k / (k + 1) * own + whole / (k + 1) + identity)
        logits.append(-((queries - mean) @ inverse * (queries - mean)).sum(1))
    return torch.stack(logits, 1)


def simple_cnaps(support, labels, queries):
    return mahalanobis(support[:, 0], F.one_hot(labels).to(support), queries[:, 0], 1)


def transductive_cnaps(support, labels, queries):
    points, queries, targets = torch.cat([support, queries])[:, 0], queries[:, 0], F.one_hot(labels).to(support)
    rounds = [mahalanobis(support[:, 0], targets, queries, 0)]
    while len(rounds) < 3 or (len(rounds) < 5 and (rounds[-1].argmax(1) != rounds[-2].argmax(1)).any()):
        rounds.append(mahalanobis(points, torch.cat([targets, rounds[-1].softmax(1)]), queries, 0))
    return rounds[-1]


HEADS = {
    "ncc": lambda support, labels, queries: centroid_logits(support[:, 0], labels, queries[:, 0]),
    "pa": pa,
    "sur": sur,
    "urt": urt,
    "simple-cnaps-head": simple_cnaps,
    "transductive-cnaps-head": transductive_cnaps,
}


@torch.no_grad()
def embed(bank, images):
    """By the stock networks."""
    return torch.stack([m.network.to(m.runtime.device)(m.batch(images).contiguous()) for m in bank.values()], 1)


def logits(method, images, labels, queries):
    """What one of fsslab's classifiers should give. ``labels`` count from 0."""
    options = {name: getattr(method, name) for name in ("steps", "attention") if hasattr(method, name)}
    return HEADS[method.name](embed(method.bank, images), labels, embed(method.bank, queries), **options)
