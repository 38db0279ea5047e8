"""The syntax of a user's function, read from its bytecode.

Bytecode is what runs. Source text is unavailable for ``exec`` and some notebooks, and may have been edited since.
"""

import dis
from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise, takewhile
from types import CodeType
from typing import Any, NamedTuple

_IGNORED_OPERATIONS = frozenset({"NOP", "EXTENDED_ARG"})
_IGNORED_CLASS_ATTRIBUTES = frozenset({"__doc__", "__firstlineno__", "__module__"})
_ATTRIBUTE_OPERATIONS = frozenset({"LOAD_ATTR", "LOAD_METHOD"})
_HAS_DOCSTRING_FLAG = 0x4000000


class Import(NamedTuple):
    """An import statement: the module, the names after ``from ... import``, and the number of leading dots."""

    module_name: str
    names: tuple[str, ...]
    level: int


def describe_code(code: CodeType) -> list[Any]:
    """Return the signature and instructions of ``code``, without file names, line numbers or docstrings."""
    instructions = _get_instructions(code)
    offsets = [instruction.offset for instruction in instructions]
    jump_opcodes = {*dis.hasjrel, *dis.hasjabs}
    operations = [
        (opname, bisect_left(offsets, argval) if opcode in jump_opcodes else argval)
        for opname, opcode, argval in ((i.opname, i.opcode, i.argval) for i in instructions)
    ]
    handlers = [
        ([bisect_left(offsets, offset) for offset in (entry.start, entry.end, entry.target)], entry.depth)
        for entry in dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    ]
    argument_counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    return [code.co_varnames, argument_counts, code.co_flags & ~_HAS_DOCSTRING_FLAG, operations, handlers]


def find_global_references(code: CodeType) -> Iterator[tuple[str, ...]]:
    """Yield each global name that ``code`` or its nested functions read, followed by the attributes read from it."""
    for instructions in _walk_code(code):
        for index, instruction in enumerate(instructions):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                attributes = takewhile(lambda other: other.opname in _ATTRIBUTE_OPERATIONS, instructions[index + 1 :])
                yield instruction.argval, *(attribute.argval for attribute in attributes)


def find_imports(code: CodeType) -> Iterator[Import]:
    """Yield the import statements in ``code`` and its nested functions."""
    for instructions in _walk_code(code):
        for level, names, instruction in zip(instructions, instructions[1:], instructions[2:], strict=False):
            if instruction.opname == "IMPORT_NAME":
                yield Import(instruction.argval, names.argval or (), level.argval)


def _walk_code(code: CodeType) -> Iterator[list[dis.Instruction]]:
    yield _get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


@lru_cache(maxsize=1024)
def _get_instructions(code: CodeType) -> list[dis.Instruction]:
    instructions = [entry for entry in dis.get_instructions(code) if entry.opname not in _IGNORED_OPERATIONS]
    ignored_offsets = set()
    for load, store in pairwise(instructions):
        if store.opname == "STORE_NAME" and store.argval in _IGNORED_CLASS_ATTRIBUTES:
            ignored_offsets |= {load.offset, store.offset}
    return [instruction for instruction in instructions if instruction.offset not in ignored_offsets]
