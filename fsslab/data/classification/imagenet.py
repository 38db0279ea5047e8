"""ImageNet's training folders, with the WordNet graph that gives its splits and episodes."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

from fsslab.data.classification.assembly import Found
from fsslab.data.classification.folders import class_folders
from fsslab.data.classification.sampler import Hierarchy
from fsslab.data.classification.splits import Lookup
from fsslab.data.dataset import split_name
from fsslab.data.listing import image_files, subfolders
from fsslab.data.tables import read_lines, reading

IS_A = "wordnet.is_a.txt"
SPECIFICATION = "ilsvrc_2012_dataset_spec.json"
DUPLICATE_LISTS = [f"ImageNet_{other}_duplicates.txt" for other in ("Caltech101", "Caltech256", "CUBirds")]
CARNIVORE, DEVICE = "n02075296", "n03183080"

Graph = dict[str, set[str]]
"""The children of every node. Leaves have none."""


def is_imagenet(folder: Path) -> bool:
    """Other sets use WordNet ids too, so this asks for the name, WordNet's file, or all 1,000 classes."""
    synsets = [inner for inner in subfolders(folder) if re.fullmatch(r"n\d{8}", inner.name)]
    if synsets and ("ilsvrc_2012" in (folder.name, folder.parent.name) or Lookup([folder], None).find(IS_A)):
        return True
    return len(synsets) == 1000 and any(file.name.startswith(synsets[0].name) for file in image_files(synsets[0]))


def imagenet(root: Path, lookup: Lookup) -> Found:
    lists = [file for name in DUPLICATE_LISTS if (file := lookup.find(name))]
    lines = (line.partition("#")[0].strip() for file in lists for line in read_lines(file))
    found = class_folders(root, skip={line.rpartition("/")[2] for line in lines})
    notes = []
    if len(lists) < len(DUPLICATE_LISTS):
        notes.append("Duplicates of Caltech and CUB images stay in. `fsslab data download` fetches their lists.")
    graphs = {}
    if file := lookup.find("ilsvrc_2012_hierarchy.json", SPECIFICATION):
        graphs = _stored_graphs(file)
    elif file := lookup.find(IS_A):
        graphs = _derived_graphs(file, found.classes)
    if file:
        with reading(file):
            spans = {split: _spans(graph) for split, graph in graphs.items()}
        found.published = {split: [node for node in graph if not graph[node]] for split, graph in graphs.items()}
        families = [sorted(spans[s][node]) for s, graph in graphs.items() for node in graph if graph[node]]
        found.hierarchy = Hierarchy("wordnet", sorted(families))
    else:
        notes.append(f"There is no hierarchy, so classes are drawn uniformly. Put {IS_A} in the folder.")
    found.notes = notes
    return found


def _stored_graphs(file: Path) -> dict[str, Graph]:
    with reading(file):
        stored = json.loads(file.read_bytes())
        return {
            split_name(split): {node["wn_id"]: set(node["children_ids"]) for node in nodes}
            for split, nodes in stored.get("split_subgraphs", stored).items()
        }


def _derived_graphs(file: Path, labels: Collection[str]) -> dict[str, Graph]:
    """Validation classes lie under *carnivore* and test classes under *device*; the rest are for training."""
    parents = defaultdict(set)
    with reading(file):
        for parent, child in map(str.split, read_lines(file)):
            parents[child].add(parent)
        TopologicalSorter(parents).prepare()

    @cache
    def lineage(node: str) -> frozenset[str]:
        return frozenset({node}).union(*map(lineage, parents[node]))

    def graph(leaves: Iterable[str], top: str | None) -> Graph:
        nodes = {node for leaf in leaves for node in lineage(leaf) if top is None or top in lineage(node)}
        children: Graph = {node: set() for node in nodes}
        for node in nodes:
            for parent in parents[node] & nodes:
                children[parent].add(node)
        return _collapsed(children)

    known = {label for label in labels if parents[label]}
    val = {label for label in known if CARNIVORE in lineage(label)}
    test = {label for label in known - val if DEVICE in lineage(label)}
    return {
        "train": graph(known - val - test, None),
        "val": graph(val, CARNIVORE),
        "test": graph(test, DEVICE),
    }


def _collapsed(graph: Graph) -> Graph:
    """Replace each node that has one child by that child, so that a chain is not drawn once per link."""
    kept: Graph = {}
    heir: dict[str, str] = {}
    for node in TopologicalSorter(graph).static_order():
        children = {heir[child] for child in graph[node]}
        if len(children) == 1:
            heir[node] = children.pop()
        else:
            heir[node], kept[node] = node, children
    return kept


def _spans(graph: Graph) -> dict[str, set[str]]:
    leaves: dict[str, set[str]] = {}
    for node in TopologicalSorter(graph).static_order():
        leaves[node] = {leaf for child in graph[node] for leaf in leaves[child]} or {node}
    return leaves
