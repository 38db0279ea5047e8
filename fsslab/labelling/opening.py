"""Opening a folder to label, or a synthetic one to try the tools on."""

import tempfile
from pathlib import Path
from typing import Any

from PIL import Image

from fsslab.classification import classifier
from fsslab.data import Item, load_dataset
from fsslab.errors import require_choice
from fsslab.labelling.project import LabelProject, MaskProject, Project
from fsslab.segmentation import segmenter
from fsslab.storage import PathLike

_PRESETS: dict[str, dict[str, Any]] = {"smoke": {"image_size": 112}, "laptop": {}, "paper": {}}
_SYNTHETIC_IMAGES = 10


def open_project(
    folder: PathLike | None = None, task: str = "segmentation", *, out: PathLike | None = None, preset: str = "laptop"
) -> Project:
    """A project with the ``auto`` method. With no folder, a temporary one of partly labelled synthetic images."""
    require_choice("task", task, ("segmentation", "classification"))
    require_choice("preset", preset, _PRESETS)
    kind, create = (MaskProject, segmenter) if task == "segmentation" else (LabelProject, classifier)
    project = kind(folder or Path(tempfile.mkdtemp(prefix="fsslab-")) / "synthetic", create(**_PRESETS[preset]), out)
    if not folder:
        _fill(project)
    return project


def _fill(project: Any) -> None:
    masks = isinstance(project, MaskProject)
    data = load_dataset("synthetic-lesions" if masks else "synthetic-blooms")
    labels = list(data.classes)[: 1 if masks else 2]
    for i in range(_SYNTHETIC_IMAGES):
        turn, label = i // len(labels), labels[i % len(labels)]
        item, file = Item(label, data.classes[label][turn]), project.folder / f"synthetic-{i}.png"
        Image.fromarray(data.image(item)).save(file)
        if turn < 2 and masks:
            project.paint(file, data.mask(item))
        elif turn < 2:
            project.name(file, label)
