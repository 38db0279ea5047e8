"""ABCDFSS as its equations read: one head after another, and InfoNCE through a full matrix of logits."""

import torch
import torch.nn.functional as F
from torch import nn

from fsslab.runtime import seeded
from fsslab.segmentation.abcdfss import Heads


def heads(taps, channels, seed):
    """One stage's, with fsslab's first weights."""
    with seeded(seed):
        joint = Heads(taps, channels)
    for first, second, bias in zip(joint.first, *(p.chunk(taps) for p in joint.second.parameters()), strict=True):
        norm = nn.BatchNorm2d(64, track_running_stats=False)
        head = nn.Sequential(nn.Conv2d(channels, 64, 1, bias=False), norm, nn.ReLU(), nn.Conv2d(64, 64, 1))
        head[0].weight.data, head[3].weight.data, head[3].bias.data = first[..., None, None], second[..., None], bias
        yield head


def consistency(moved, seen):
    """Of (views, channels, cells)."""
    positions = torch.arange(moved.shape[2], device=moved.device).repeat(len(moved))
    gaps = (moved.mean(2) - seen.mean(2)).abs().mean() + (moved.var(2) - seen.var(2)).abs().mean()
    return F.cross_entropy((moved.mT @ seen / 0.5).flatten(0, 1), positions) + gaps


def separation(moved, seen, mask):
    anchor, *sides = ((x * m).sum((0, 2)) for x, m in ((moved, mask), (seen, mask), (seen, 1 - mask)))
    return -F.cosine_similarity(torch.stack(sides), anchor).log_softmax(0)[0]


@torch.enable_grad()
def attention(head, query, support, mask, method):
    """``query`` and ``support`` are one tap of the images, and of their sheared views."""
    sides, sheared = [(method.shear(plain), seen) for plain, seen in (query, support)], method.shear(mask).flatten(2)
    sgd = torch.optim.SGD(head.parameters(), method.lr)
    for _ in range(method.steps):
        own, other = ([F.normalize(head(x)).flatten(2) for x in side] for side in sides)
        sgd.zero_grad()
        (consistency(*own) + consistency(*other) + separation(*other, sheared)).backward()
        sgd.step()
    with torch.no_grad():
        cells, keys = (head(side[0]).movedim(1, 3).flatten(0, 2) for side in (query, support))
        return ((cells @ keys.T / 8).softmax(1) @ mask.flatten()).view(1, 1, *mask.shape[2:])


def scores(method, taps, query, supports, masks):
    """The map that is thresholded. ``taps`` reads (images, 3, H, W) bytes, and ``masks`` is (shots, 1, H, W)."""
    maps = []
    for stage in zip(*(taps(x) for images in (query, supports) for x in (images, method.shear(images))), strict=True):
        mask = F.adaptive_avg_pool2d(masks, stage[0][0].shape[2:])
        for head, *tap in zip(heads(len(stage[0]), stage[0][0].shape[1], method.seed), *stage, strict=True):
            maps.append(attention(head.to(mask.device), tap[:2], tap[2:], mask, method))
    fused = torch.cat([F.interpolate(own, maps[0].shape[2:], mode="bilinear") for own in maps]).mean(0, keepdim=True)
    return F.interpolate(fused, method.size, mode="bilinear")
