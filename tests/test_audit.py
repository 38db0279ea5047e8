import numpy as np
import pytest

import fsslab


class NearestColour:
    def fit(self, images, masks):
        self.colours = [images[0][side].mean(0) for side in (masks[0], ~masks[0])]
        return self

    def predict(self, image):
        inside, outside = (np.abs(image - colour).sum(2) for colour in self.colours)
        return inside < outside


class KeepsItsFirstFit(NearestColour):
    def fit(self, images, masks):
        return self if hasattr(self, "colours") else super().fit(images, masks)


class Unseeded(NearestColour):
    def predict(self, image):
        return super().predict(image) ^ (np.random.default_rng().random(image.shape[:2]) < 0.1)


class Threshold(NearestColour):
    def predict(self, image):
        return image.mean(2) < image.mean()


@pytest.mark.parametrize(
    ("method", "failed"),
    [
        (NearestColour(), []),
        (KeepsItsFirstFit(), ["independent of order", "stateless"]),
        (Unseeded(), ["repeatable", "independent of order", "stateless"]),
        (Threshold(), ["uses the support's labels", "uses the support's images"]),
        (fsslab.segmenter("copy-mask"), ["uses the support's images"]),
    ],
)
def test_each_fault_is_found(method, failed, lesions):
    report = fsslab.audit(method, lesions.episodes(1, 4), size=64)
    assert list(report.table.index[~report.table["passed"]]) == failed
    assert report.passed == (not failed) and len(report.faults) == len(failed) and not hasattr(method, "colours")


def test_classifiers_are_audited_too():
    class First:
        def fit(self, images, labels):
            self.label = min(labels)
            return self

        def predict(self, images):
            return [self.label] * len(images)

    episodes = fsslab.load_dataset("digits").episodes(shots=1, ways=3, queries=2, count=2)
    assert fsslab.audit(fsslab.classifier("ncc"), episodes).passed
    assert len(fsslab.audit(First(), episodes).faults) == 2
