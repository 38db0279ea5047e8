"""PATNet as its equations read: a square transform of every tap, and the backbone run for every pass."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.plain.hsnet import PlainNetwork, resize


def masked_mean(features, mask):
    return (features * mask).sum((2, 3)) / (mask.sum((2, 3)) + 1e-6)


class PlainPATNet(PlainNetwork):
    def __init__(self, network):
        super().__init__(network)
        self.anchors = nn.ParameterList(anchor.detach().clone() for anchor in network.anchors)

    def transform(self, level, q, s, mask):
        prototypes = F.normalize(torch.stack([masked_mean(s, 1 - mask), masked_mean(s, mask)], 1), dim=2)
        matrix = F.normalize(self.anchors[level]).mT @ torch.linalg.pinv(prototypes).mT
        return [(matrix @ x.flatten(2)).view_as(x) for x in (q, s * mask)]

    def fine_tune_on(self, query, supports, masks, steps, lr):
        self.hpn_learner.requires_grad_(False)
        adam = torch.optim.Adam(self.anchors, lr)
        for _ in range(steps):
            adam.zero_grad()
            for support, mask in zip(supports, masks, strict=True):
                q, s = self.taps(query), self.taps(support)
                grid = q[0][0].shape[2:]
                inside, shown = self.head(q, s, mask, grid).softmax(1)[:, 1:], resize(mask[:, None].float(), grid)
                found = torch.cat([masked_mean(tap, inside) for tap in q[0]]).log_softmax(1)
                wanted = torch.cat([masked_mean(tap, shown) for tap in s[0]]).softmax(1)
                (F.kl_div(found, wanted, reduction="sum") / len(supports)).backward()
            adam.step()
