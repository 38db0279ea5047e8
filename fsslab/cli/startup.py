"""Interpreter settings that shorten the command's start-up and exit. Library code never applies them."""

import atexit
import gc
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_LAZY_IMPORTS = {"torchvision.ops.roi_align": ["torch._dynamo.utils"]}
"""By importing module: imports that it uses only inside functions."""

_SKIPPED_IMPORTS = {"timm.layers.attention_flex": ["torch.nn.attention.varlen", "torch.nn.attention.flex_attention"]}
"""By importing module: optional imports, for attention over packed sequences, which no backbone of fsslab uses."""

_TIMM_TYPING = "timm.layers.typing"
"""Its ``disable_compiler`` decorator imports the compiler. PyTorch's equivalent defers that to the first call."""


@contextmanager
def reduce_startup_time() -> Iterator[None]:
    """Within the block, import timm without PyTorch's compiler, and exclude imported modules from garbage collection.

    The interpreter's final collections are skipped too. Each of the three costs about a second.
    """
    finder = _Finder()
    module_count = len(sys.modules)

    def freeze_after_imports(phase: str, info: dict[str, int]) -> None:
        nonlocal module_count
        if phase == "stop" and len(sys.modules) != module_count:
            module_count = len(sys.modules)
            gc.freeze()

    sys.meta_path.insert(0, finder)
    gc.callbacks.append(freeze_after_imports)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        gc.callbacks.remove(freeze_after_imports)
        gc.unfreeze()
        atexit.register(_skip_final_collections)


def _skip_final_collections() -> None:
    if "triton" not in sys.modules:  # its bindings would print every uncollected object as a leak
        gc.freeze()


class _Finder:
    """Selects ``_Loader`` for the modules through which timm imports ``torch._dynamo``."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in {*_LAZY_IMPORTS, *_SKIPPED_IMPORTS, _TIMM_TYPING}:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__lazy_modules__"] = _LAZY_IMPORTS.get(self.name, [])
        skipped = [name for name in _SKIPPED_IMPORTS.get(self.name, []) if name not in sys.modules]
        sys.modules.update(dict.fromkeys(skipped))  # type: ignore[arg-type]  # importing None raises ImportError
        try:
            super().exec_module(module)
        finally:
            for name in skipped:
                del sys.modules[name]
        if self.name == _TIMM_TYPING:
            vars(module)["disable_compiler"] = sys.modules["torch"]._disable_dynamo
