"""Chest X-rays of Shenzhen and Montgomery (Jaeger et al., 2014; Candemir et al., 2014), with lung masks."""

from pathlib import Path

from fsslab.data.dataset import Item
from fsslab.data.listing import image_files
from fsslab.data.segmentation.dataset import PairedFiles
from fsslab.data.segmentation.pairing import by_stem, match
from fsslab.errors import InputError

_HOSPITALS = {"shenzhen": "CHNCXR", "montgomery": "MCUCXR"}


class ChestXray(PairedFiles):
    """The download has 704 pairs. The benchmark's loader can read only Shenzhen's 566, which is a split here."""

    def __init__(self, root: Path) -> None:
        if not (root / "masks").is_dir():
            raise InputError(f"{root} has the X-rays but no `masks` folder. Unpack the whole download.")
        images, masks = by_stem(image_files(root / "CXR_png")), by_stem(image_files(root / "masks"), "_mask")
        named, left_out = match(images, masks, root)
        super().__init__(
            "lung",
            {Item("lung", name): pair for name, pair in named.items()},
            splits={split: {"lung": [n for n in named if n.startswith(code)]} for split, code in _HOSPITALS.items()},
            left_out=left_out,
            benchmark=("shenzhen", 566),
        )

    @staticmethod
    def recognises(root: Path) -> bool:
        return (root / "CXR_png").is_dir()
