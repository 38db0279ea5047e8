"""Each plain segmenter as a method, with the weights and settings of one of fsslab's. Images have its size."""

import copy

import numpy as np
import timm
import torch
import torch.nn.functional as F

from fsslab.segmentation import AdapterSpec
from fsslab.segmentation.abcdfss import threshold
from fsslab.segmentation.fptrans.network import Transformer, margins
from fsslab.segmentation.network import cross_entropy
from tests.plain import abcdfss
from tests.plain.hsnet import PlainNetwork, Taps, pixels
from tests.plain.patnet import PlainPATNet, masked_mean


class Plain:
    def __init__(self, method):
        self.method, self.device = method, method.record["device"]

    def fit(self, images, masks):
        self.images, self.supports = np.stack(images), [self.read(image) for image in images]
        self.masks = [torch.tensor(mask, device=self.device)[None] for mask in masks]
        self.adapt()
        return self

    def adapt(self):
        pass

    def read(self, image):
        return pixels(image, self.device)


class HSNet(Plain):
    kind = PlainNetwork

    def __init__(self, method):
        super().__init__(method)
        self.network = self.kind(method.network).to(self.device)
        self.start = copy.deepcopy(self.network.state_dict())

    def predict(self, image):
        return self.network.predict(self.read(image), self.supports, self.masks)


class DFN(HSNet):
    def adapt(self):
        self.network.load_state_dict(self.start)
        self.network.fine_tune(self.supports, self.masks, self.method.steps, self.method.lr)


class PATNet(HSNet):
    kind = PlainPATNet

    def predict(self, image):
        self.network.load_state_dict(self.start)
        self.network.fine_tune_on(self.read(image), self.supports, self.masks, self.method.steps, self.method.lr)
        return super().predict(image)


class ABCDFSS(Plain):
    def __init__(self, method):
        super().__init__(method)
        self.taps = Taps(method.record["backbone"], self.device)

    def predict(self, image):
        def taps(images):
            return self.taps(torch.cat([self.read(one.movedim(0, 2)) for one in images]))

        query, supports = (torch.tensor(part).movedim(3, 1) for part in (image[None], self.images))
        scores = abcdfss.scores(self.method, taps, query, supports, torch.stack(self.masks).float())
        return (scores > threshold(scores))[0, 0].cpu().numpy()


class FPTrans(Plain):
    """fsslab's network is the plain one. Here it has PyTorch's own products, and every step runs all of it."""

    def __init__(self, method):
        super().__init__(method)
        backbone, side, shots, adapter = method.network.record.values()
        self.network = Transformer(backbone, side, shots, AdapterSpec.parse(adapter), method.network.runtime)
        self.network.eval().requires_grad_(False).load_state_dict(method.network.state_dict())

    def adapt(self):
        self.adapters, random = copy.deepcopy(self.network.adapters).requires_grad_(), np.random.default_rng(0)
        if self.method.steps:
            adam, masks = torch.optim.Adam(self.adapters.parameters(), self.method.lr), torch.cat(self.masks).float()
        for _ in range(self.method.steps):
            maps, proxies = self.run(self.images[0], random)
            adam.zero_grad()
            found = margins(maps[0, 1:], proxies.expand(len(masks), -1, -1), masks.shape[1:])
            cross_entropy(found, masks, balanced=True).mean().backward()
            adam.step()

    @torch.no_grad()
    def predict(self, image):
        maps, proxies = self.run(image, np.random.default_rng(0))
        return (margins(maps[:, 0], proxies, image.shape[:2])[0] > 0).cpu().numpy()

    def run(self, query, random):
        network, masks = self.network, torch.cat(self.masks)[None].cpu().numpy()
        features = network.encode(np.concatenate([query[None], self.images])[None], masks, random)[0]
        maps = network.upsample(features, self.adapters)
        return maps, network.proxies(maps[:, 1:], masks, random)


class PANet(Plain):
    def __init__(self, method):
        super().__init__(method)
        self.taps = Taps(method.record["backbone"], self.device, stages=2)

    def adapt(self):
        features = self.taps(torch.cat(self.supports))[1][-1]
        mask = F.adaptive_avg_pool2d(torch.stack(self.masks).float(), features.shape[2:])
        self.prototypes = torch.stack([masked_mean(features, side).mean(0) for side in (1 - mask, mask)])

    def predict(self, image):
        cosines = F.cosine_similarity(self.taps(self.read(image))[1][-1], self.prototypes[..., None, None])
        return F.interpolate(cosines[None], image.shape[:2], mode="bilinear")[0].argmax(0).bool().cpu().numpy()


class Ridge(Plain):
    def __init__(self, method):
        super().__init__(method)
        self.vit = timm.create_model(method.record["backbone"], pretrained=True, img_size=method.record["image_size"])
        self.grid = self.vit.eval().requires_grad_(False).to(self.device).patch_embed.grid_size

    def features(self, images):
        return F.normalize(self.vit.forward_features(images)[:, self.vit.num_prefix_tokens :].flatten(0, 1))

    def adapt(self):
        x = F.pad(self.features(torch.cat(self.supports)), (0, 1), value=1)
        share = F.adaptive_avg_pool2d(torch.stack(self.masks).float(), self.grid).flatten()
        inside, outside = share / share.sum() / 2, (1 - share) / (1 - share).sum() / 2
        penalty = F.pad(x.new_full([x.shape[1] - 1], 0.01), (0, 1)).diag()
        self.weights = torch.linalg.solve(x.T * (inside + outside) @ x + penalty, x.T @ (inside - outside))

    def predict(self, image):
        scores = (self.features(self.read(image)) @ self.weights[:-1] + self.weights[-1]).view(1, 1, *self.grid)
        return (F.interpolate(scores, image.shape[:2], mode="bilinear")[0, 0] > 0).cpu().numpy()


SEGMENTERS = {kind.__name__.lower(): kind for kind in (HSNet, DFN, PATNet, ABCDFSS, FPTrans, PANet, Ridge)}
