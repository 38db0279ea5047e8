"""Data sets, episodes, and the readers of images and masks."""

from fsslab.data.dataset import Dataset, Item
from fsslab.data.episodes import Episode, Episodes, load_episodes
from fsslab.data.images import read_image
from fsslab.data.loading import load_dataset
from fsslab.data.masks import read_mask

__all__ = [
    "Dataset",
    "Episode",
    "Episodes",
    "Item",
    "load_dataset",
    "load_episodes",
    "read_image",
    "read_mask",
]
