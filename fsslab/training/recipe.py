"""The settings that training shares across tasks."""

import math
from dataclasses import asdict, dataclass, fields

from fsslab.errors import require_choice, require_count, require_positive
from fsslab.runtime import Runtime
from fsslab.storage import PathLike, Record

_NO_EFFECT_ON_WEIGHTS = ("cache_gb", "init", "device", "precision")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train.

    Attributes:
        micro_batch: Samples in one pass; gradients accumulate over the batch.
        restart: With the ``cosine`` schedule, steps until the rate restarts. By default it never does.
        validate_every: Steps between validations, of which the best is kept; 0 keeps the last step.
        init: A checkpoint to start from.
        half: Store the checkpoint in float16.
    """

    steps: int
    batch_size: int
    lr: float
    schedule: str
    restart: int | None = None
    micro_batch: int | None = None
    validate_every: int = 500
    validation_episodes: int = 300
    seed: int = 0
    init: PathLike | None = None
    half: bool = False
    device: str | None = None
    precision: str = "auto"

    def __post_init__(self) -> None:
        require_choice("schedule", self.schedule, ("constant", "cosine"))
        require_positive("lr", self.lr)
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is int or (field.type == int | None and value is not None):
                require_count(field.name, value, least=0 if field.name in ("seed", "validate_every") else 1)

    @property
    def runtime(self) -> Runtime:
        return Runtime.choose(self.device, self.precision)

    @property
    def record(self) -> Record:
        """A job adds the contents of ``init``, since its path determines nothing."""
        return {k: v for k, v in asdict(self).items() if k not in _NO_EFFECT_ON_WEIGHTS} | self.runtime.record

    def rate_factor(self, step: int) -> float:
        """½(1 + cos(π(t mod T)/T)) under the cosine schedule."""
        period = self.restart or self.steps
        return (1 + math.cos(math.pi * (step % period) / period)) / 2 if self.schedule == "cosine" else 1.0
