"""A module's structure as JSON data, so that a checkpoint can rebuild a user's backbone without holding code."""

import ast
import importlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fsslab.storage import Record

_IMPORTED_LIBRARIES = ("timm", "torchvision")
"""Those that a checkpoint may cause to be imported. Any other class must already be defined."""


class UndescribedModuleError(Exception):
    """A module cannot be described as data, or cannot be rebuilt from its description."""


def describe_module(module: nn.Module) -> Record:
    """Return the class name, literal attributes, tensor shapes and submodules of ``module``.

    Raises:
        UndescribedModuleError: If it has a hook, a non-persistent buffer, or an attribute that is not a literal.
    """
    base_attributes = vars(nn.Module())
    attributes = {name: value for name, value in vars(module).items() if name not in base_attributes}
    has_transient_buffers = any(module._buffers[name] is not None for name in module._non_persistent_buffers_set)
    if module._forward_hooks or module._forward_pre_hooks or has_transient_buffers or not _is_literal(attributes):
        raise UndescribedModuleError(f"{type(module).__qualname__} holds values other than literals and weights")
    return {
        "class": _get_class_name(type(module)),
        "attributes": repr(attributes),
        "parameters": _describe_tensors(module._parameters),
        "buffers": _describe_tensors(module._buffers),
        "modules": {name: None if child is None else describe_module(child) for name, child in module._modules.items()},
    }


def rebuild_module(description: Record) -> nn.Module:
    """Return a module with the structure that ``describe_module`` recorded, and weights of zero.

    Raises:
        UndescribedModuleError: If one of its classes is not defined in this process.
    """
    class_name = description["class"]
    if (library := class_name.partition(".")[0]) in _IMPORTED_LIBRARIES:
        importlib.import_module(library)
    classes = [cls for cls in _find_subclasses(nn.Module) if _get_class_name(cls) == class_name]
    if not classes:
        raise UndescribedModuleError(f"its class {class_name} has not been imported")
    module = object.__new__(classes[-1])  # the latest definition, if a notebook cell ran twice
    nn.Module.__init__(module)
    vars(module).update(ast.literal_eval(description["attributes"]))
    for name, tensor in _create_tensors(description["parameters"]):
        module._parameters[name] = None if tensor is None else nn.Parameter(tensor, tensor.is_floating_point())
    module._buffers.update(_create_tensors(description["buffers"]))
    for name, child in description["modules"].items():
        module._modules[name] = child and rebuild_module(child)
    return module


def _is_literal(value: Any) -> bool:
    try:
        return bool(ast.literal_eval(repr(value)) == value)
    except (ValueError, SyntaxError):
        return False


def _get_class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _find_subclasses(cls: type[nn.Module]) -> Iterator[type[nn.Module]]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _find_subclasses(subclass)


def _describe_tensors(tensors: dict[str, Any]) -> Record:
    return {
        name: None if tensor is None else [list(tensor.shape), str(tensor.dtype).removeprefix("torch.")]
        for name, tensor in tensors.items()
    }


def _create_tensors(descriptions: Record) -> Iterator[tuple[str, torch.Tensor | None]]:
    for name, description in descriptions.items():
        yield name, description and torch.zeros(description[0], dtype=getattr(torch, description[1]))
