"""What every classification method does with its input and its bank."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fsslab.backbones.bank import GENERAL_DOMAIN, Bank, home_domain
from fsslab.backbones.embedder import Embedder
from fsslab.classification.parc import parc
from fsslab.data.class_labels import read_class_labels
from fsslab.data.images import ImageSet, pictures, read_images, resize_image
from fsslab.data.prefetch import group_by_cost
from fsslab.errors import InputError, require_count
from fsslab.predictors import Origin, Saveable
from fsslab.products import quick_products
from fsslab.storage import Record

MOST_SUPPORTS = 10_000
_MAX_CHUNK_IMAGE_COUNT = 64
_MAX_CHUNK_BYTES = 2**26
_MAX_KEPT_SIDE = 512


class Support(NamedTuple):
    """``targets`` is (images, ways), one-hot."""

    images: ImageSet
    targets: Tensor


@dataclass
class Predictor(Saveable):
    """Labels images through ``head(embed(images))``.

    Attributes:
        classes: The support's distinct labels, in the order of their first appearance and of the logits.
        details: What was done for this support, such as the backbone chosen. Results keep them.
        losses: The support loss before each adaptation step.
    """

    embed: Callable[[Sequence[np.ndarray]], Tensor]
    head: Callable[[Tensor], Tensor]
    details: Record = field(default_factory=dict)
    losses: list[float] = field(default_factory=list)
    classes: list[Any] = field(default_factory=list)

    @torch.no_grad()
    @quick_products()
    def logits(self, images: Any) -> Tensor:
        """(images, classes)."""
        chunks = group_images(map(self.read_query, pictures(images)), _MAX_CHUNK_IMAGE_COUNT)
        embeddings = list(map(self.embed, chunks))
        return self.head(torch.cat(embeddings)) if embeddings else torch.empty(0, len(self.classes))

    def predict(self, images: Any) -> list[Any]:
        """For each image, one of the support's labels."""
        return [self.classes[i] for i in self.logits(images).argmax(1).tolist()]


def group_images(images: Iterable[np.ndarray], max_count: int) -> Iterator[list[np.ndarray]]:
    """Yield lists of at most ``max_count`` consecutive images, and of fewer if the images are large."""
    min_cost = _MAX_CHUNK_BYTES // max_count
    return group_by_cost(images, lambda pixels: max(pixels.nbytes, min_cost), min_cost * max_count)


class Classifier(ABC):
    """Fitting returns a predictor, and leaves the method as it was.

    Attributes:
        domain: Where the tasks come from, if that is known. ``evaluate`` sets it.
        supports_tf32: Whether the method has a ``tf32`` option, which ``precision="auto"`` turns on.
    """

    task = "classification"
    name: ClassVar[str]
    default_precision: ClassVar[str] = "auto"
    supports_tf32: ClassVar[bool] = False
    origin: Origin | None = None

    def __init__(self, bank: Bank) -> None:
        self.bank = bank
        self.runtime = next(iter(bank.values())).runtime
        self.domain: str | None = None
        self.settings: Record = {}
        self._notes: list[str] = []

    @property
    def seen(self) -> bool:
        """Whether a checkpoint's own record says that the domain trained it."""
        return any(self.domain in member.trained_on for member in self.bank.values())

    @property
    def record(self) -> Record:
        """Whatever determines the method's predictions."""
        backbones = [[name, m.fingerprint, list(m.trained_on)] for name, m in self.bank.items()]
        context = {"backbones": backbones, "domain": self.domain, "seen": self.seen, "notes": self._notes}
        return {"name": self.name} | self.settings | context | self.runtime.record

    def for_domain(self, domain: str, classes: Iterable[str] = ()) -> Self:
        """This method for the tasks of one domain, with notes on any of its classes that trained a backbone."""
        method, members = copy.copy(self), self.bank.values()
        method.domain, method._notes = domain, []
        if domain == GENERAL_DOMAIN and any(member.pretrained for member in members):
            method._notes.append("The backbone's pretraining saw ImageNet's test classes, so this score is inflated.")
        if known := set(classes) & {label for member in members for label in member.trained_on.get(domain, ())}:
            method._notes.append(f"{len(known)} of these classes trained the backbone. Score the test split instead.")
        return method

    @torch.inference_mode(False)
    @quick_products()
    def fit(self, images: Any, labels: Any) -> Predictor:
        """``images`` are paths, Pillow images or arrays; ``labels`` are any hashable values, one for each."""
        support, labels = self._read(images, labels)
        predictor = self._fit(support)
        predictor.classes = list(dict.fromkeys(labels))
        predictor.remember(self.origin, support.images, labels)
        return predictor

    def _read(self, images: Any, labels: Any) -> tuple[Support, list[Any]]:
        """Validate and decode a support set. Its target columns follow the first appearances in the returned labels."""
        images = list(pictures(images))
        labels = read_class_labels(labels)
        if len(images) != len(labels):
            raise InputError(f"There are {len(images)} support images and {len(labels)} labels. Give one for each.")
        require_count("The number of support images", len(images), 0, MOST_SUPPORTS)
        index = {label: i for i, label in enumerate(dict.fromkeys(labels))}
        if len(index) < 2:
            raise InputError(f"The support shows {len(index)} classes. Give examples of at least two.")
        targets = torch.eye(len(index))[[index[label] for label in labels]].to(self.runtime.device)
        return Support(read_images(images, self.reduce_image), targets), labels

    def reduce_image(self, pixels: np.ndarray) -> np.ndarray:
        """Return a large (height, width, 3) byte image at the size at which the bank uses it, and others unchanged."""
        if pixels.shape[0] * pixels.shape[1] <= _MAX_KEPT_SIDE**2:
            return pixels
        first, *others = (member.preprocessing for member in self.bank.values())
        if all((other.size, other.antialias) == (first.size, first.antialias) for other in others):
            return first.resize(pixels).round().byte().contiguous().numpy()
        side = max(_MAX_KEPT_SIDE, *first.size, *(max(other.size) for other in others))
        return resize_image(pixels, (side, side))

    @abstractmethod
    def _fit(self, support: Support) -> Predictor: ...

    def __repr__(self) -> str:
        return f"<classifier {self.name} on {', '.join(self.bank)}: {self.settings}>"


class OneBackbone(Classifier):
    """A method that works on one backbone, chosen for each task.

    A seen domain takes its own. Otherwise the best PARC score on the support wins, the earlier of equals.
    With one shot in every class PARC is undefined, and the bank's first, most general backbone is used.
    """

    def _fit(self, support: Support) -> Predictor:
        name = self._select(support)
        predictor = self._adapt(self.bank[name], support)
        predictor.details |= self._describe_adaptation(name, len(predictor.losses))
        return predictor

    @staticmethod
    def _describe_adaptation(backbone_name: str, step_count: int) -> Record:
        return {"backbone": backbone_name, "steps": step_count}

    @abstractmethod
    def _adapt(self, backbone: Embedder, support: Support) -> Predictor: ...

    def _select(self, support: Support) -> str:
        own = [name for name, member in self.bank.items() if self.domain and home_domain(member) == self.domain]
        names = own or list(self.bank)
        if len(names) == 1 or len(support.images) == support.targets.shape[1]:
            return names[0]
        labels = support.targets.argmax(1)
        scores = [parc(self.bank[name].embed(support.images), labels) for name in names]
        return names[int(np.argmax(np.nan_to_num(scores, nan=-np.inf)))]
