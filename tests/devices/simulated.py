"""An accelerator in name only. Its tensors hold CPU values, refuse to meet CPU tensors, and note each wait.

A *wait* is anything for which a GPU's host would have to let the device's queue drain.
"""

import os
import traceback
from contextlib import nullcontext
from unittest.mock import Mock, patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
NAME = "simulated"
waits = []
"""Where in fsslab each one happened."""

_WAITING = {aten._local_scalar_dense, aten.item, aten.equal, aten._linalg_check_errors, aten.is_nonzero}
_WAITING |= {aten.nonzero, aten.masked_select, aten._linalg_svd, aten._linalg_eigh, aten.linalg_pinv}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Remote(torch.Tensor):
    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=f"{NAME}:0", **layout)
        tensor.held = held
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), options=None):
        return _run(op, args, options or {})

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.held.data_ptr()

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update(vars(self) | {"held": copy.held})
        return copy

    def __tensor_flatten__(self):
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Remote(inner["held"])


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), options=None):
        return _run(op, args, options) if options and _is_remote(options.get("device")) else op(*args, **options or {})


class _Constructors(TorchFunctionMode):
    """These make their tensor out of the dispatcher's sight."""

    def __torch_function__(self, function, types, args=(), options=None):
        options = options or {}
        if function in (torch.tensor, torch.as_tensor) and _is_remote(options.get("device")):
            return function(*args, **options | {"device": "cpu"}).to(NAME)
        if function is torch.Tensor.new_tensor and isinstance(args[0], Remote):
            return args[0].held.new_tensor(*args[1:], **options).to(NAME)
        return function(*args, **options)


class _Generator(torch.Generator):
    def __new__(cls, device=None):
        return super().__new__(cls)


class _Graph:
    """A CUDA graph's rules: a replay repeats the device's operations on the same memory, and nothing of the host's.

    A real capture computes nothing. This one has to, so it stands for the first replay.
    """

    recording = None

    def capture_begin(self, *_):
        self.tape = _Graph.recording = []
        self.replays = 0

    def capture_end(self):
        _Graph.recording = None

    def pool(self):
        return None

    def replay(self):
        for op, args, options, results in self.tape if self.replays else ():
            again = op(*args, **options)
            for kept, new in zip(*map(pytree.tree_leaves, (results, again)), strict=True):
                if torch.is_tensor(kept) and kept.data_ptr() != new.data_ptr():
                    kept.data.copy_(new)
        self.replays += 1
        waits.append("replay")


def watch_with_graphs(*call):
    cuda = {"CUDAGraph": _Graph, "stream": nullcontext, "Stream": Mock(), "current_stream": Mock()}
    able = patch("fsslab.graphs._can_record", lambda device: device.type == NAME and _Graph.recording is None)
    with patch.multiple(torch.cuda, **cuda), able:
        return watch(*call)


def install():
    """For the rest of the process."""
    _setup_privateuseone_for_python_backend(NAME)
    getattr(torch, NAME).get_amp_supported_dtype = lambda: [torch.bfloat16]
    torch.Generator = _Generator
    torch.autograd.set_multithreading_enabled(False)
    _Factories().__enter__()
    _Constructors().__enter__()


def call_with_environment(environment, function, *args):
    with patch.dict(os.environ, environment):
        return function(*args)


def watch(job, *args):
    """A job's result on this device, and its waits."""
    waits.clear()
    return job(*args, NAME), waits


def _is_remote(device):
    return device is not None and torch.device(device).type == NAME


def _run(op, args, options):
    kind, tensors = op.overloadpacket, [t for t in pytree.tree_leaves((args, options)) if torch.is_tensor(t)]
    local = [t for t in tensors if not isinstance(t, Remote) and t.ndim and t.numel()]
    leaving = options.get("device") is not None and not _is_remote(options["device"])
    if kind in (aten._to_copy, aten.copy_):
        blocking = not (options.get("non_blocking") or args[2:] == (True,))
        waiting = leaving or (bool(local) and (blocking or (kind is aten.copy_ and args[0].is_cpu)))
    elif kind in _INDEXING and isinstance(args[0], Remote):
        waiting = bool(local) or any(index is not None and index.dtype == torch.bool for index in args[1])
    elif local and "device" not in options:
        raise RuntimeError(f"{op} was given tensors on both devices.")
    else:
        waiting = kind in _WAITING or op is aten.nanmedian.default
    if _Graph.recording is not None and (waiting or local):
        raise RuntimeError(f"{op} involves the host, which a graph cannot.")
    if waiting:
        frames = [frame for frame in traceback.extract_stack() if "/fsslab/" in frame.filename]
        waits.append(f"{frames[-1].filename.rpartition('/')[2]}:{frames[-1].name}" if frames else "")
    held, settings = pytree.tree_map_only(Remote, lambda t: t.held, (args, options))
    if "device" in options:
        settings["device"] = "cpu"
    if kind is aten.convolution_backward_overrideable:
        op, held = aten.convolution_backward.default, (*held[:3], held[2].shape[:1], *held[3:])
    result = op(*held, **settings)
    if _Graph.recording is not None:
        _Graph.recording.append((op, held, settings, result))
    if leaving or (kind is aten.copy_ and args[0].is_cpu):
        return args[0] if kind is aten.copy_ else result
    result = pytree.tree_map_only(torch.Tensor, Remote, result)
    return result if not op._schema.returns else return_and_correct_aliasing(op, args, options, result)
