"""HSNet and the DFN as their equations read: dense correlations, and the backbone run for every pass."""

import numpy as np
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.transforms.v2.functional import normalize


def pixels(image, device="cpu"):
    values = torch.tensor(np.ascontiguousarray(image), device=device).permute(2, 0, 1)[None].contiguous() / 255
    return normalize(values, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


def resize(x, size):
    return F.interpolate(x, size, mode="bilinear", align_corners=True)


class Conv4d(nn.Module):
    """On (batch, channels, query h, query w, support h, support w)."""

    def __init__(self, inputs, outputs, kernel, stride):
        super().__init__()
        self.stride = stride
        self.conv1 = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2)
        self.conv2 = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2)

    def forward(self, x):
        first = on_query(self.conv1, x[..., :: self.stride, :: self.stride])
        b, c, hq, wq, hs, ws = x.shape
        second = self.conv2(x.permute(0, 2, 3, 1, 4, 5).reshape(-1, c, hs, ws).contiguous())
        return first + second.unflatten(0, (b, hq, wq)).permute(0, 3, 1, 2, 4, 5).contiguous()


def on_query(function, x):
    b, c, hq, wq, hs, ws = x.shape
    y = function(x.permute(0, 4, 5, 1, 2, 3).reshape(-1, c, hq, wq).contiguous())
    return y.unflatten(0, (b, hs, ws)).permute(0, 3, 4, 5, 1, 2).contiguous()


def block(widths, kernels, strides):
    layers = []
    for inputs, outputs, kernel, stride in zip(widths, widths[1:], kernels, strides, strict=False):
        layers += [Conv4d(inputs, outputs, kernel, stride), nn.GroupNorm(4, outputs), nn.ReLU(True)]
    return nn.Sequential(*layers)


class Learner(nn.Module):
    def __init__(self, taps):
        super().__init__()
        self.encoder_layer4 = block((taps[2], 16, 64, 128), (3, 3, 3), (2, 2, 2))
        self.encoder_layer3 = block((taps[1], 16, 64, 128), (5, 3, 3), (4, 2, 2))
        self.encoder_layer2 = block((taps[0], 16, 64, 128), (5, 5, 3), (4, 4, 2))
        self.encoder_layer4to3 = block([128] * 4, (3, 3, 3), (1, 1, 1))
        self.encoder_layer3to2 = block([128] * 4, (3, 3, 3), (1, 1, 1))
        convs = [nn.Conv2d(i, o, 3, padding=1) for i, o in ((128, 128), (128, 64), (64, 64), (64, 2))]
        self.decoder1 = nn.Sequential(convs[0], nn.ReLU(), convs[1], nn.ReLU())
        self.decoder2 = nn.Sequential(convs[2], nn.ReLU(), convs[3])

    def encode(self, fine, middle, coarse):
        fine, middle, coarse = self.encoder_layer2(fine), self.encoder_layer3(middle), self.encoder_layer4(coarse)
        middle = self.encoder_layer4to3(middle + on_query(lambda x: resize(x, middle.shape[2:4]), coarse))
        fine = self.encoder_layer3to2(fine + on_query(lambda x: resize(x, fine.shape[2:4]), middle))
        return fine.mean((4, 5))

    def decode(self, code, size):
        x = self.decoder1(code)
        return resize(self.decoder2(resize(x, (2 * x.shape[2], 2 * x.shape[3]))), size)


class Adapter(nn.Module):
    def __init__(self, factors, residual):
        super().__init__()
        self.factors, self.residual = nn.ParameterList(f.detach().clone() for f in factors), residual

    def forward(self, features):
        x = features
        for factor in self.factors:
            x = F.conv2d(x, factor[:, :, None, None])
        return features + x if self.residual else x


class Taps:
    """Each block of stages 2 and on, before its last ReLU."""

    def __init__(self, name, device, stages=3):
        resnet = timm.create_model(name, pretrained=True).eval().requires_grad_(False).to(device)
        self.lower = nn.Sequential(resnet.conv1, resnet.bn1, resnet.act1, resnet.maxpool, resnet.layer1)
        self.stages = [resnet.layer2, resnet.layer3, resnet.layer4][:stages]
        for stage in self.stages:
            for unit in stage:
                closing = unit.act3 if hasattr(unit, "act3") else unit.act2
                closing.register_forward_pre_hook(lambda _, inputs: self.tapped[-1].append(inputs[0].clone()))

    def __call__(self, images, shallow=lambda x: x):
        x, self.tapped = shallow(self.lower(images)), []
        for stage in self.stages:
            self.tapped.append([])
            x = stage(x)
        return self.tapped


class PlainNetwork(nn.Module):
    """Starts with a copy of the weights of one of fsslab's networks, under the same names."""

    def __init__(self, network):
        super().__init__()
        self.backbone = Taps(network.backbone.name, network.backbone.runtime.device)
        self.position = network.position
        self.hpn_learner = Learner(network.backbone.taps)
        self.adapters = nn.ModuleList(Adapter(adapter.factors, adapter.residual) for adapter in network.adapters)
        self.load_state_dict({name: x for name, x in network.state_dict().items() if "reference" not in name})

    def taps(self, images):
        return self.backbone(images, self.adapters[0]) if self.position == "shallow" else self.backbone(images)

    def transform(self, level, q, s, mask):
        return (self.adapters[level](q), self.adapters[level](s * mask)) if self.position == "deep" else (q, s * mask)

    def forward(self, query, support, mask):
        return self.head(self.taps(query), self.taps(support), mask, query.shape[2:])

    def head(self, query, support, mask, size):
        pyramid = []
        for level, (queries, supports) in enumerate(zip(query, support, strict=True)):
            correlations = []
            for q, s in zip(queries, supports, strict=True):
                q, s = self.transform(level, q, s, resize(mask[:, None].float(), s.shape[2:]))
                a, b = (f.flatten(2) / (f.flatten(2).norm(dim=1, keepdim=True) + 1e-5) for f in (q, s))
                correlations.append((a.mT @ b).clamp(min=0).view(len(q), *q.shape[2:], *s.shape[2:]))
            pyramid.append(torch.stack(correlations, dim=1))
        code = self.hpn_learner.encode(*pyramid)
        return self.hpn_learner.decode(self.adapters[0](code) if self.position == "decoder" else code, size)

    def loss(self, query, truth, support, mask, balanced=False):
        weight = torch.stack([(~truth.bool()).sum(), truth.sum()]).reciprocal() if balanced else None
        return F.cross_entropy(self(query, support, mask), truth.long(), weight)

    def fine_tune(self, supports, masks, steps, lr, balanced=True):
        """Each shot is its own query. Gives the loss before each step."""
        self.hpn_learner.requires_grad_(False)
        adam, losses = torch.optim.Adam(self.adapters.parameters(), lr), []
        for _ in range(steps):
            adam.zero_grad()
            losses.append(0)
            for support, mask in zip(supports, masks, strict=True):
                loss = self.loss(support, mask, support, mask, balanced) / len(supports)
                loss.backward()
                losses[-1] += loss.detach()
            adam.step()
        return list(map(float, losses))

    def sam_svn_step(self, optimiser, batch, rho):
        matrices = list(self.adapters.parameters())
        gradients = torch.autograd.grad(self.loss(*batch), matrices)
        with torch.no_grad():
            factors = [torch.linalg.svd(matrix) for matrix in matrices]
            slopes = [(u * (g @ vh.T)).sum(0) for (u, _, vh), g in zip(factors, gradients, strict=True)]
            offsets = [
                u * s @ vh * rho / torch.cat(slopes).norm() for (u, _, vh), s in zip(factors, slopes, strict=True)
            ]
            torch._foreach_add_(matrices, offsets)
        optimiser.zero_grad()
        self.loss(*batch).backward()
        with torch.no_grad():
            torch._foreach_sub_(matrices, offsets)
        optimiser.step()

    @torch.no_grad()
    def predict(self, query, supports, masks):
        votes = sum(self(query, support, mask).argmax(1)[0] for support, mask in zip(supports, masks, strict=True))
        return (votes / max(votes.max(), 1) >= 0.5).cpu().numpy()
