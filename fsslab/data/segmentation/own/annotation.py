"""What every kind of annotation is read into."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np


class Drawing(Protocol):
    def draw(self) -> np.ndarray:
        """One class's mask as bytes."""


class Annotated(NamedTuple):
    """One class in one image. ``label`` is None where the annotation does not name it.

    With ``is_embedded``, the pixels are stored in ``source``, and ``image`` only names the sample.
    """

    label: str | None
    image: Path
    source: Path
    drawing: Drawing
    is_embedded: bool = False

    @property
    def pixel_path(self) -> Path:
        return self.source if self.is_embedded else self.image


@dataclass
class Found:
    samples: list[Annotated] = field(default_factory=list)
    left_out: dict[str, list[str]] = field(default_factory=dict)
    listed_paths: set[Path] = field(default_factory=set)
    """The files that are either loaded or reported in ``left_out``."""

    def leave_out(self, reason: str, name: str) -> None:
        self.left_out.setdefault(reason, []).append(name)
