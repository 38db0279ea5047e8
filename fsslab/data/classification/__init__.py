"""Classification data: Meta-Dataset's downloads, class folders, torchvision and built-in domains."""

from fsslab.data.classification.dataset import ClassificationDataset
from fsslab.data.classification.domains import DOMAINS
from fsslab.data.classification.layouts import LAYOUTS, find_loader, get_format_loader
from fsslab.data.classification.sampler import PROTOCOLS
from fsslab.data.classification.samples import SAMPLES
from fsslab.data.classification.wrapped import from_torchvision

__all__ = [
    "DOMAINS",
    "LAYOUTS",
    "PROTOCOLS",
    "SAMPLES",
    "ClassificationDataset",
    "find_loader",
    "from_torchvision",
    "get_format_loader",
]
