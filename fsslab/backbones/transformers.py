"""The timm vision transformers that fsslab supports: those with one sequence of blocks over one patch grid."""

from typing import Any

from fsslab.backbones.pretrained import create_network
from fsslab.errors import InputError

HYBRID_STRIDE = 32
"""A multiple of the stride of every convolutional patch embedding."""

_HYBRID_MODULES = "vision_transformer_hybrid", "vitamin"
_MODULES = "vision_transformer", "vision_transformer_relpos", "deit", "eva", "beit", *_HYBRID_MODULES


def is_transformer_name(name: object) -> bool:
    """Return whether ``name`` is in a supported timm family, or is a user's registered ``vit_*`` model."""
    import timm

    return isinstance(name, str) and (timm.models.is_model_in_modules(name, _MODULES) or name.startswith("vit_"))


def is_hybrid_name(name: object) -> bool:
    """Return whether ``name`` is a transformer whose patch embedding is a convolutional network."""
    import timm

    return isinstance(name, str) and timm.models.is_model_in_modules(name, _HYBRID_MODULES)


def create_transformer(name: str, image_size: int | tuple[int, int], **options: Any) -> Any:
    """Return ``create_network(name, **options)`` with its position embeddings resized for ``image_size``."""
    if not is_transformer_name(name):
        raise InputError(
            "`backbone` must be the name of a timm vision transformer of the ViT, DeiT, EVA or BEiT family, "
            f"such as 'vit_small_patch16_224'; got {name!r}."
        )
    return create_network(name, img_size=image_size, **options)
