"""URL's distillation (Li, Liu and Bilen, 2021): one student learns from a teacher for each domain."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsslab.analysis.similarity import alignment, centred, gram
from fsslab.backbones.embedder import Embedder
from fsslab.backbones.heads import stored_head
from fsslab.errors import InputError
from fsslab.optim.passes import Loss
from fsslab.runtime import seeded
from fsslab.training.batches import Batch
from fsslab.training.classification import BackboneJob, BackboneRecipe, Domain

_TEMPERATURE = 4


class Weighting(NamedTuple):
    """A domain's multiple of the batch size, its λ, and the restart periods κ over which its teacher fades."""

    share: int = 1
    weight: float = 1
    periods: int = 1


class DistillationJob(BackboneJob):
    """Each domain's loss is CE + λ·max(0, 1 − t/(κT))·(16·KL(teacher ‖ student) + 1 − CKA).

    CKA compares the teacher's features with the student's after a linear adaptor, which Adam trains and which is
    then discarded. With b-SAM, which is its own optimiser, the adaptors are trained like the other weights.
    """

    def __init__(
        self,
        domains: Sequence[Domain],
        recipe: BackboneRecipe,
        teachers: Sequence[Embedder],
        weightings: Sequence[Weighting],
    ) -> None:
        super().__init__(domains, recipe, [weighting.share for weighting in weightings])
        self.teachers, self.weightings, device = teachers, weightings, self.start.runtime.device
        with seeded(recipe.seed):
            self.teacher_heads = [
                _head_of(teacher, data, self.start).to(device)
                for teacher, data in zip(teachers, self.domains, strict=True)
            ]
            shapes = [(teacher.width, self.start.width) for teacher in teachers]
            self.adaptors = nn.ParameterList(nn.init.xavier_normal_(torch.empty(shape)) for shape in shapes).to(device)
        self.model.add_module("adaptors", self.adaptors)
        self.record |= {"teachers": [teacher.fingerprint for teacher in teachers], "weightings": weightings}

    def __cache_key__(self) -> Any:
        return super().__cache_key__(), self.teachers

    def _base_optimiser(self) -> Any:
        return [super()._base_optimiser(), torch.optim.Adam(self.adaptors, 0.1, weight_decay=5e-4, fused=True)]

    def _create_loss(self, batches: list[Batch], step: int) -> Loss:
        """This loss depends on ``step``, so a CUDA graph cannot replay it."""
        return partial(self._loss, batches, step)

    def _domain_loss(self, domain: int, features: Tensor, batch: Batch, step: int) -> Tensor:
        loss, (_, weight, periods) = (
            super()._domain_loss(domain, features, batch, step),
            self.weightings[domain],
        )
        strength = weight * (1 - step / (periods * (self.recipe.restart or self.recipe.steps)))
        if strength <= 0:
            return loss
        teacher = self.teachers[domain]
        with torch.no_grad():
            taught = teacher.frozen(teacher.preprocessing.normalise(batch[0]).to(teacher.runtime.dtype)).float()
            wanted = (self.teacher_heads[domain](taught) / _TEMPERATURE).softmax(1)
        divergence = F.kl_div(
            (self.heads[domain](features) / _TEMPERATURE).log_softmax(1), wanted, reduction="batchmean"
        )
        similarity = alignment(
            *(centred(gram(F.normalize(x), "rbf")) for x in (taught, features @ self.adaptors[domain].mT))
        )
        return loss + strength * (_TEMPERATURE**2 * divergence + 1 - similarity)


def _head_of(teacher: Embedder, data: Any, student: Embedder) -> nn.Module:
    classes, known = list(data.classes), teacher.trained_on.get(data.name, None if teacher.trained_on else [])
    head = stored_head(teacher.head) if "weight" in teacher.head else None
    same_classes = known is not None and known[: len(classes)] in ([], classes)  # published files list none
    if head is None or not same_classes or head(torch.ones(1, teacher.width)).shape[1] != len(classes):
        raise InputError(f"The teacher of {data.name} was not trained on its {len(classes)} classes. Train it on them.")
    if teacher.preprocessing.size != student.preprocessing.size:
        raise InputError(f"The teacher of {data.name} and the student read different sizes. Give one `image_size`.")
    return head
