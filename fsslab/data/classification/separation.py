"""Redrawing of a class whose supports and queries contain copies of one image."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate, chain

from fsslab.data.dataset import Item
from fsslab.data.duplicates import DuplicateDetector


def has_shared_image(detector: DuplicateDetector, support: Sequence[Item], query: Sequence[Item]) -> bool:
    """Return whether an image of ``support`` is an exact duplicate of one of ``query``."""
    identifiers = detector.identify_images([*support, *query])
    return not set(identifiers[: len(support)]).isdisjoint(identifiers[len(support) :])


def partition_candidates(
    detector: DuplicateDetector,
    candidates: Sequence[Item],
    *,
    support: Sequence[Item],
    query: Sequence[Item],
    min_shot_count: int,
    query_count: int,
    get_group: Callable[[str], Hashable] | None,
) -> tuple[list[Item], list[Item]]:
    """Partition one class's shuffled ``candidates`` into possible supports and queries that share no image or group.

    Args:
        support: The supports of the episode's other classes. Their duplicates cannot be queries.
        query: The queries of the episode's other classes. Their duplicates cannot be supports.
        min_shot_count: The number of supports to reach first.
        query_count: The number of queries to reach with the remaining candidates.
        get_group: The sampler's group key, if any.
    """
    items = [*candidates, *support, *query]
    identifiers = dict(zip(items, detector.identify_images(items), strict=True))
    group_of_image: dict[Hashable, Hashable] = {}
    groups = defaultdict(list)
    for item in candidates:
        key = get_group(item.name) if get_group else identifiers[item]
        if group_of_image.setdefault(identifiers[item], key) == key:  # a copy in a second group would link the two
            groups[key].append(item)
    support_keys, query_keys = (
        {group_of_image[identifiers[item]] for item in subset if identifiers[item] in group_of_image}
        for subset in (support, query)
    )
    fixed_supports = [item for key, group in groups.items() if key in support_keys - query_keys for item in group]
    fixed_queries = [item for key, group in groups.items() if key in query_keys - support_keys for item in group]
    free_groups = [group for key, group in groups.items() if key not in support_keys and key not in query_keys]
    total_count = len(fixed_supports) + len(fixed_queries) + sum(map(len, free_groups))
    orders = [free_groups, sorted(free_groups, key=len), sorted(free_groups, key=len, reverse=True)]
    *_, order_index, boundary = min(
        (max(min_shot_count - (total_count - count), 0), max(query_count - count, 0), order_index, boundary)
        for order_index, order in enumerate(orders)
        for boundary, count in enumerate(accumulate(map(len, order), initial=len(fixed_queries)))
    )
    order = orders[order_index]
    return [*fixed_supports, *chain(*order[boundary:])], [*fixed_queries, *chain(*order[:boundary])]
