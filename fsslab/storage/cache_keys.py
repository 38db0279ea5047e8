"""The one function that builds cache keys, from values, the files that they name and the code that they run."""

__lazy_modules__ = ["torch", "fsslab.graphs"]

import copyreg
import dataclasses
import enum
import importlib
import os
import site
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash

from fsslab.graphs import Replay
from fsslab.storage.bytecode import describe_code, find_global_references, find_imports
from fsslab.storage.file_hashes import hash_files
from fsslab.storage.hashing import hash_file, hash_tensor
from fsslab.storage.package_syntax import hash_package_modules

_NUMBER_TYPES = frozenset({type(None), type(...), bool, int, float, complex})
_MAX_DIRECTORY_ENTRIES = 10_000
_PICKLE_PROTOCOL = 4
_IGNORED_CLASS_ATTRIBUTES = frozenset(
    {
        *("__doc__", "__module__", "__firstlineno__", "__static_attributes__", "__dict__", "__weakref__"),
        *("__annotations__", "__annotate_func__", "__annotations_cache__", "__orig_bases__", "__parameters__"),
        *("__type_params__", "__dataclass_fields__", "__dataclass_params__", "__slotnames__", "_abc_impl"),
        "__classdictcell__",
    }
)


class UnhashableError(Exception):
    """A value holds state that no hash can represent, such as an open file or a generator."""


def create_cache_key(value: Any, *, follow_paths: bool = True) -> str:
    """Return a key that changes whenever anything that determines the behaviour of ``value`` does.

    An object contributes its class and the state that it would pickle, or the result of its ``__cache_key__`` method
    if it has one. A user's class or function contributes its syntax and every global that it reads. One from fsslab
    contributes the syntax of its module and of that module's imports. One from an installed library contributes its
    name, its module's source and the library's version.

    Args:
        value: Any value.
        follow_paths: Whether a path, or a string that names a file, contributes the content that it refers to.
            Otherwise paths are ignored.

    Raises:
        UnhashableError: If ``value`` cannot be hashed faithfully.
    """
    hasher = _Hasher(follow_paths)
    try:
        value_hash = hasher.hash(value)
    except (RecursionError, OSError) as error:
        raise UnhashableError(str(error)) from error
    return hasher.hash([value_hash, hash_package_modules(hasher.package_modules)])


def get_attributes(value: object) -> dict[str, Any]:
    """Return the instance attributes of ``value``, without the values of its cached properties."""
    return _remove_cached_properties(type(value), vars(value))


class _Hasher:
    def __init__(self, follow_paths: bool) -> None:
        self.package_modules: set[str] = set()
        self._follow_paths = follow_paths
        self._ancestor_depths: dict[int, int] = {}
        self._hashes: dict[int, tuple[Any, str]] = {}  # holding the value prevents the reuse of its id

    def hash(self, value: Any) -> str:
        value_type = type(value)
        if value_type in _NUMBER_TYPES:
            return repr(value)
        if value_type is str:
            return repr(value) + (hash_files([Path(value)]) if self._follow_paths and _is_file_name(value) else "")
        if id(value) in self._hashes:
            return self._hashes[id(value)][1]
        if id(value) in self._ancestor_depths:
            return f"cycle {len(self._ancestor_depths) - self._ancestor_depths[id(value)]}"
        self._ancestor_depths[id(value)] = len(self._ancestor_depths)
        text = f"{value_type.__name__}({','.join(self._hash_components(value))})"
        del self._ancestor_depths[id(value)]
        value_hash = xxhash.xxh3_128_hexdigest(text.encode(errors="backslashreplace"))
        self._hashes[id(value)] = value, value_hash
        return value_hash

    def _hash_components(self, value: Any) -> list[str]:
        value_type = type(value)
        if value_type in (list, tuple):
            return [self.hash(item) for item in value]
        if value_type in (dict, MappingProxyType):
            return [self.hash(item) for pair in value.items() for item in pair]
        if value_type in (set, frozenset):
            return [self.hash(item) for item in sorted(value, key=repr)]
        if value_type in (bytes, bytearray):
            return [xxhash.xxh3_128_hexdigest(value)]
        if value_type in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            return [str(value.dtype), str(value.shape), xxhash.xxh3_128_hexdigest(content.data)]
        if "torch" in sys.modules and isinstance(value, torch.Tensor):  # loading a dataset must not import torch
            if value.is_meta or value.is_nested:
                raise UnhashableError("it holds a meta or nested tensor")
            dense = value.dequantize() if value.is_quantized else value.to_dense()
            return [hash_tensor(dense), str(value.requires_grad)]
        if isinstance(value, Path):
            return [_hash_path(value)] if self._follow_paths else []
        return [self.hash(component) for component in self._get_components(value)]

    def _get_components(self, value: Any) -> list[Any]:
        if isinstance(value, ModuleType):
            return self._get_module_components(value)
        if isinstance(value, type):
            return self._get_class_components(value)
        if isinstance(value, FunctionType):
            return self._get_function_components(value)
        if isinstance(value, CodeType):
            return describe_code(value)
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, CellType):
            with suppress(ValueError):  # an unassigned variable
                return [value.cell_contents]
            return []
        if isinstance(value, defaultdict) and value.default_factory is Replay:  # CUDA graphs, recorded on first use
            return []
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, cached_property):
            return [value.func]
        if isinstance(value, enum.Enum):
            return [type(value), value.name, value.value]
        if hasattr(type(value), "__cache_key__"):
            return [type(value), value.__cache_key__()]
        if isinstance(value, staticmethod | classmethod | _CACHED_FUNCTION_TYPE):
            return [value.__wrapped__]
        return _get_pickled_components(value)

    def _get_module_components(self, module: ModuleType) -> list[Any]:
        if not _is_user_module(module.__name__, getattr(module, "__file__", None)):
            if module.__name__ == "fsslab":  # it imports its names dynamically
                self.package_modules.add("fsslab.studies")
            return [self._describe_library_module(module.__name__)]
        return [{name: value for name, value in sorted(vars(module).items()) if not name.startswith("__")}]

    def _get_class_components(self, cls: type) -> list[Any]:
        is_builtin = not cls.__flags__ & _HEAP_TYPE_FLAG
        if is_builtin or not _is_user_module(cls.__module__):
            return [self._describe_library_module(cls.__module__), cls.__qualname__, cls.__bases__]
        ignored_names = _IGNORED_CLASS_ATTRIBUTES | (_GENERATED_METHODS if dataclasses.is_dataclass(cls) else set())
        attributes = {
            name: value
            for name, value in sorted(vars(cls).items())
            if name not in ignored_names and type(value).__name__ not in _SLOT_TYPE_NAMES
        }
        return [cls.__name__, cls.__bases__, attributes]

    def _get_function_components(self, function: FunctionType) -> list[Any]:
        code = function.__code__
        module_name = function.__globals__.get("__name__", "")
        bound_values = [function.__defaults__, function.__kwdefaults__, function.__closure__]
        if _is_user_module(module_name, function.__globals__.get("__file__")):
            return [code, bound_values, vars(function), list(_resolve_references(function))]
        components = [self._describe_library_module(module_name), code.co_qualname]
        if _is_library_attribute(function):
            return [*components, self._describe_library_module(function.__module__), function.__qualname__]
        return [*components, describe_code(code), bound_values]  # a closure, or a decorator around a user's function

    def _describe_library_module(self, module_name: str) -> str:
        if module_name.partition(".")[0] == "fsslab":
            self.package_modules.add(module_name)
            return module_name
        return _describe_installed_module(module_name)


_HEAP_TYPE_FLAG = 1 << 9
_CACHED_FUNCTION_TYPE = type(cache(print))
_GENERATED_METHODS = frozenset({"__repr__", "__replace__"})
_SLOT_TYPE_NAMES = frozenset({"member_descriptor", "getset_descriptor", "_tuplegetter"})


def _get_pickled_components(value: Any) -> list[Any]:
    reduce = copyreg.dispatch_table.get(type(value))
    try:
        reduced: Any = reduce(value) if reduce else value.__reduce_ex__(_PICKLE_PROTOCOL)
    except Exception as error:
        raise UnhashableError(f"it holds an object of type {type(value).__qualname__}: {error}") from error
    if isinstance(reduced, str):  # the name of a global
        return [type(value), getattr(value, "__module__", None), reduced]
    constructor, arguments, state, list_items, dict_items = (*reduced, None, None, None)[:5]
    if type(state) is dict:
        state = _remove_cached_properties(type(value), state)
    return [type(value), constructor, arguments, state, list(list_items or ()), list(dict_items or ())]


def _remove_cached_properties(cls: type, attributes: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in attributes.items()
        if not isinstance(getattr(cls, str(name), None), cached_property)
    }


def _resolve_references(function: FunctionType) -> Iterator[Any]:
    """Yield the globals that a user's function reads, and the modules that it imports."""
    for name, *attributes in dict.fromkeys(find_global_references(function.__code__)):
        if name in function.__globals__ and not name.startswith("__"):
            yield _resolve_attributes(function.__globals__[name], attributes)
    for module_name, names, level in find_imports(function.__code__):
        with suppress(ImportError):
            module = importlib.import_module("." * level + module_name, function.__globals__.get("__package__"))
            if hasattr(module, "__path__"):
                __import__(module.__name__, fromlist=names)  # imports those of the names that are submodules
            yield [_resolve_attributes(module, [name]) for name in names] or module


def _resolve_attributes(value: Any, attributes: list[str]) -> Any:
    """Follow ``attributes`` through the user's and fsslab's modules, so that their other names are left out."""
    for attribute in attributes:
        if not isinstance(value, ModuleType):
            break
        if not (value.__name__.startswith("fsslab") or _is_user_module(value.__name__, vars(value).get("__file__"))):
            break
        value = getattr(value, attribute, None)
    return value


def _is_user_module(module_name: str, file_name: str | None = None) -> bool:
    """Return whether a module is neither fsslab's, nor the standard library's, nor an installed package's."""
    package_name = module_name.partition(".")[0]
    if package_name == "fsslab":
        return False
    if module_name == "__main__":
        return True
    file_name = file_name or getattr(sys.modules.get(module_name), "__file__", None)
    if not file_name or not Path(file_name).is_absolute():
        file_name = getattr(sys.modules.get(package_name), "__file__", None)
    if not file_name:
        return package_name not in sys.stdlib_module_names
    return file_name.endswith((".py", ".ipynb")) and not file_name.startswith(_get_library_directories())


def _is_library_attribute(function: FunctionType) -> bool:
    """Return whether ``function`` can be imported by its name from fsslab or a library."""
    value = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        value = getattr(value, name, None)
    return value is function and not _is_user_module(function.__module__)


@cache
def _get_library_directories() -> tuple[str, ...]:
    directories = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    directories += [entry for entry in sys.path if Path(entry).name in ("site-packages", "dist-packages")]
    return tuple(directory + os.sep for directory in directories)


@cache
def _describe_installed_module(module_name: str) -> str:
    package_name = module_name.partition(".")[0]
    if package_name in sys.stdlib_module_names:
        return f"{module_name} {sys.version_info[:2]}"
    path = Path(getattr(sys.modules.get(module_name), "__file__", None) or "")
    source_hash = hash_file(path) if path.is_file() else None
    return f"{module_name} {getattr(sys.modules.get(package_name), '__version__', None)} {source_hash}"


def _is_file_name(text: str) -> bool:
    return ("." in text or os.sep in text) and os.path.isfile(text)  # noqa: PTH113  # accepts any string


def _hash_path(path: Path) -> str:
    if not path.is_dir():
        return f"{path.name} {hash_files([path])}"
    entries = sorted(islice(path.rglob("*"), _MAX_DIRECTORY_ENTRIES + 1))
    if len(entries) > _MAX_DIRECTORY_ENTRIES:
        raise UnhashableError(f"it refers to {path}, a directory of over {_MAX_DIRECTORY_ENTRIES:,} entries")
    file_paths = [entry for entry in entries if entry.is_file()]
    return f"{[entry.relative_to(path).as_posix() for entry in file_paths]} {hash_files(file_paths)}"
