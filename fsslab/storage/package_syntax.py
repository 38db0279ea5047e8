"""Hashes of fsslab's own modules: their syntax without comments or docstrings, and that of what they import."""

import ast
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import TypedDict

import xxhash

from fsslab.storage.cache_entries import get_cache_directory, load_or_compute_json
from fsslab.storage.hashing import digest, get_file_status

PACKAGE_DIRECTORY = Path(__file__).parents[1]


class _ModuleSyntax(TypedDict):
    """A module's hash, and each of its imports as (module, imported name, local name). Names may be empty."""

    hash: str
    is_package: bool
    imports: list[list[str]]


def hash_package_modules(module_names: Iterable[str]) -> str:
    """Return a hash of the named fsslab modules and of every fsslab module that they depend on.

    If the files were edited after fsslab was imported, either version may be running. The hash then covers both, so
    that no result is stored under the key of code that did not compute it.
    """
    signature = get_file_status(_SOURCE_PATHS.values()).signature
    hashes = {_hash_dependencies(frozenset(module_names), version) for version in (_INITIAL_SIGNATURE, signature)}
    return digest(sorted(hashes))


@lru_cache(maxsize=256)
def _hash_dependencies(module_names: frozenset[str], signature: str) -> str:
    index = _load_index(signature)
    visited: set[tuple[str, str]] = set()
    pending = [(module_name, "") for module_name in module_names]
    hashes = {}
    while pending:
        module_name, name = dependency = pending.pop()
        if dependency in visited or module_name not in index:
            continue
        visited.add(dependency)
        syntax = index[module_name]
        origins = [(source, imported) for source, imported, local in syntax["imports"] if name and local == name]
        if syntax["is_package"] and origins:  # a re-exported name does not depend on the package's other modules
            pending += origins
        elif f"{module_name}.{name}" in index:
            pending.append((f"{module_name}.{name}", ""))
        else:
            hashes[module_name] = syntax["hash"]
            pending += [(source, imported) for source, imported, _ in syntax["imports"]]
    return digest(hashes)


@lru_cache(maxsize=4)
def _load_index(signature: str) -> dict[str, _ModuleSyntax]:
    """Parsing the package takes most of a second, so the result is cached under the hash of its bytes."""
    sources = _INITIAL_SOURCES if signature == _INITIAL_SIGNATURE else _read_sources()
    name = digest({module_name: xxhash.xxh3_128_hexdigest(source) for module_name, source in sources.items()})
    return load_or_compute_json(
        get_cache_directory() / "hashes" / f"syntax-{name}.json",
        lambda: {module_name: _parse_module(module_name, source) for module_name, source in sources.items()},
    )


def _parse_module(module_name: str, source: bytes) -> _ModuleSyntax:
    is_package = _SOURCE_PATHS[module_name].stem == "__init__"
    try:
        tree = ast.parse(source)
    except SyntaxError:  # a file that is being edited
        return {"hash": xxhash.xxh3_128_hexdigest(source), "is_package": is_package, "imports": []}
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [[alias.name, "", ""] for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports += [[node.module or "", alias.name, alias.asname or alias.name] for alias in node.names]
        elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [statement for statement in node.body if not _is_docstring(statement)]
    return {
        "hash": xxhash.xxh3_128_hexdigest(ast.dump(tree, annotate_fields=False).encode()),
        "is_package": is_package,
        "imports": [entry for entry in imports if entry[0] in _SOURCE_PATHS],
    }


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _read_sources() -> dict[str, bytes]:
    return {module_name: path.read_bytes() for module_name, path in _SOURCE_PATHS.items() if path.exists()}


_SOURCE_PATHS = {
    ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))
}
_INITIAL_SIGNATURE = get_file_status(_SOURCE_PATHS.values()).signature
_INITIAL_SOURCES = _read_sources()
