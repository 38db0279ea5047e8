"""timm's networks, by name."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants as hub
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fsslab.errors import InputError
from fsslab.runtime import seeded, upload

hub.HF_HUB_ETAG_TIMEOUT = min(hub.HF_HUB_ETAG_TIMEOUT, 86_400)  # httpcore2 2.19 overflows on a wait of weeks


def create_network(name: str, *, pretrained: bool = True, seed: int = 0, **options: Any) -> Any:
    """A timm network without its classifier, in inference mode. Weights download on first use."""
    import timm

    if not isinstance(name, str) or not timm.is_model(name):
        raise InputError(f"Unknown backbone {name!r}. Give a timm name such as 'resnet50.tv_in1k'.")
    try:
        if pretrained and (network := _load_cached_network(name, options)) is not None:
            return network.eval()
        with seeded(seed):
            return timm.create_model(name, pretrained=pretrained, num_classes=0, **options).eval()
    except Exception as error:  # the HTTP client, safetensors and pickle share no base class
        cause = f"{type(error).__name__}: {error}".partition("\n")[0].partition(". ")[0]
        if isinstance(error, AssertionError | TypeError):
            settings = f" with {options}" if options else ""
            raise InputError(f"Cannot build {name!r}{settings} ({cause}). Check `image_size`.") from error
        if isinstance(error, SafetensorError) and (path := _find_cached_weights(name)):
            raise InputError(
                f"The downloaded weights of {name!r} are incomplete or corrupt ({cause}). "
                f"Delete {Path(path).resolve()}, and they will be downloaded again."
            ) from error
        raise InputError(
            f"Cannot get the weights of {name!r} ({cause}). The download from huggingface.co failed or was "
            "interrupted. Check the name and the connection, and run again."
        ) from error


def _find_cached_weights(name: str) -> str | None:
    """Return the path of the safetensors file of ``name`` in the hub's cache, if it is there."""
    import timm

    config = timm.get_pretrained_cfg(name)
    if config is None or not config.hf_hub_id or config.hf_hub_filename or "@" in config.hf_hub_id:
        return None
    path = try_to_load_from_cache(config.hf_hub_id, "model.safetensors")
    return path if isinstance(path, str) else None


def _load_cached_network(name: str, options: dict[str, Any]) -> nn.Module | None:
    """Load downloaded weights with no request to the hub, and no random initialisation.

    Returns:
        None if the weights are not in the hub's cache, or if they leave a randomly initialised tensor unset.
    """
    import timm

    if (path := _find_cached_weights(name)) is None:
        return None
    overlay = {"file": path, "custom_load": False}
    with seeded(0), _SkipRandomInitialisation():
        network = timm.create_model(name, pretrained=True, num_classes=0, pretrained_cfg_overlay=overlay, **options)
    tensors = *network.parameters(), *network.buffers()
    return None if any(tensor.flatten()[:1].isnan().any() for tensor in tensors) else network


class _SkipRandomInitialisation(TorchFunctionMode):
    """In the current thread, fill tensors with NaN instead of random values."""

    _SKIPPED = frozenset({"uniform_", "normal_", "kaiming_uniform_", "kaiming_normal_", "erfinv_"})

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", None) not in self._SKIPPED:
            return function(*args, **kwargs)
        tensor = args[0] if args else kwargs["tensor"]
        with torch.no_grad():
            return tensor.fill_(torch.nan)


def load_weights(module: nn.Module, weights: dict[str, Tensor], source: object, what: str) -> None:
    """Load all of a module's tensors, or refuse with the first one that does not fit."""
    wanted = {name: tensor for name, tensor in module.state_dict().items() if "num_batches_tracked" not in name}
    for name in sorted(wanted.keys() | {name for name in weights if "num_batches_tracked" not in name}):
        need, have = (tuple(side[name].shape) if name in side else "absent" for side in (wanted, weights))
        if need != have:
            raise InputError(
                f"{source} does not fit {what}: {name} is {have} in the file and {need} in the model. "
                "Give the checkpoint that was trained for this model."
            )
    module.load_state_dict(weights, strict=False)


def normalise(pixels: Tensor, mean: tuple[float, ...], deviation: tuple[float, ...]) -> Tensor:
    """(B, H, W, 3) values of 0-255 to a standardised (B, 3, H, W) batch in channels-last memory."""
    centre, spread = _uploaded((tuple(mean), tuple(deviation)), pixels.device)
    return ((pixels.to(torch.float32) / 255 - centre) / spread).permute(0, 3, 1, 2)


def statistics(network: Any) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and deviation of a timm network's input, and for any other network ImageNet's."""
    known = getattr(network, "pretrained_cfg", {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)})
    return known["mean"], known["std"]


@cache
@torch.inference_mode(False)
def _uploaded(constants: tuple[tuple[float, ...], ...], device: torch.device) -> Tensor:
    """Once, since a CUDA graph cannot upload."""
    return upload(constants, device)
