"""Progress with time left, as plain text so that a saved notebook keeps its last state."""

import os
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def track(items: Iterable[Any], label: str, *, show: bool = True, **options: Any) -> tqdm:
    """Short jobs print nothing, and a log file gets a line every half minute at most. One rank speaks for all."""
    show = show and os.environ.get("RANK", "0") == "0"
    watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    interval = 1 if watched else 30
    return tqdm(items, label, disable=not show, delay=2, mininterval=interval, maxinterval=60, **options)
