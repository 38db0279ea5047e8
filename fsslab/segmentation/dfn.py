"""The Domain Feature Navigator (Tong et al., 2025): HSNet whose adapters are fine-tuned on each support set."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fsslab.data.images import Size
from fsslab.errors import InputError, require_choice, require_count, require_positive
from fsslab.optim.descent import descend
from fsslab.runtime import Runtime, seeded
from fsslab.segmentation.adapters import INITIALISERS, AdapterSpec, copy_adapters
from fsslab.segmentation.checkpoint import BUNDLED, load_network
from fsslab.segmentation.hsnet import HSNet
from fsslab.segmentation.network import Network, Shots
from fsslab.storage import PathLike, Record

DEFAULT_RATE = 5e-4
PAPER_RATES = {"fss": 1e-3, "deepglobe": 5e-1, "isic": 5e-3, "lung": 5e-3}
"""Published, and tuned on the targets' own test episodes (the paper's Figure 14)."""


class DFN(HSNet):
    """Each fit copies the adapters and trains them alone with Adam. Every shot serves as its own query."""

    def __init__(
        self,
        network: Network,
        image_size: int | Size,
        steps: int = 50,
        lr: float | str = DEFAULT_RATE,
        loss: str = "balanced",
        vote: str = "hsnet",
        batch_size: int | None = None,
        source: Record | None = None,
    ) -> None:
        super().__init__(network, image_size, vote, batch_size, source)
        if isinstance(lr, str):
            require_choice("lr", lr, PAPER_RATES)
            self.record["notes"].append(f"The fine-tuning rate is the paper's for {lr}, tuned on that target.")
            lr = PAPER_RATES[lr]
        require_count("steps", steps, least=0)
        require_positive("lr", lr)
        require_choice("loss", loss, ("balanced", "plain"))
        self.steps, self.lr, self.balanced = steps if network.spec else 0, lr, loss == "balanced"
        self.record |= {"name": "dfn", "steps": self.steps, "lr": lr, "loss": loss}

    def _adapt(self, batches: list[Shots], episode_count: int) -> tuple[Network, list[float]]:
        """Adam treats each number by itself, so one optimiser keeps several episodes' adapters independent."""
        if not self.steps:
            return super()._adapt(batches, episode_count)
        source = self.network
        network = source.with_adapters(source.spec, copy_adapters(source.adapters, episode_count))
        shot_count = sum(len(shots.targets) for shots in batches) // episode_count

        def compute_losses() -> Iterator[Tensor]:
            for shots in batches:
                pairs = network.create_self_pairs(shots)
                yield network.compute_losses(pairs, shots.targets, balanced=self.balanced) / shot_count

        weights = list(network.adapters.parameters())
        history = descend(torch.optim.Adam(weights, self.lr, fused=True), compute_losses, self.steps)
        changes = [
            (tuned - initial).abs().view(episode_count, -1).amax(1)
            for tuned, initial in zip(weights, source.adapters.parameters(), strict=True)
        ]
        largest_changes = torch.stack(changes).amax(0).cpu()
        if not largest_changes.isfinite().all():
            raise InputError(f"Fine-tuning diverged at the rate {self.lr}. Lower `lr`.")
        if not largest_changes.all():
            raise InputError("No gradient reached the adapters, so nothing was learned. Check the checkpoint and `lr`.")
        return network, history.sum(1).tolist()


def dfn(
    *,
    checkpoint: PathLike | None = None,
    backbone: str | None = None,
    image_size: int | Size | None = None,
    steps: int = 50,
    lr: float | str = DEFAULT_RATE,
    loss: str = "balanced",
    adapters: str = "source",
    vote: str = "hsnet",
    batch_size: int | None = None,
    seed: int = 0,
    device: str | None = None,
    precision: str = "auto",
) -> DFN:
    """By default the bundled head, trained with SAM-SVN.

    Args:
        lr: A rate, or a key of ``PAPER_RATES``.
        loss: The paper names none for fine-tuning. ``plain`` is the cross-entropy of source training, and
            ``balanced`` weighs foreground and background equally.
        adapters: Table 9. Fine-tuning starts from the ``source`` weights, or from new ones drawn with ``seed``
            (``kaiming``, ``xavier``, ``gaussian``, ``zero``); or the adapters are ``removed``.
            New ones can also be put on a plain HSNet checkpoint.
    """
    require_choice("adapters", adapters, ("source", "removed", *INITIALISERS))
    checkpoint = checkpoint or BUNDLED / "dfn.safetensors"
    network, record = load_network(checkpoint, backbone, Runtime.choose(device, precision))
    if adapters in INITIALISERS:
        with seeded(seed):
            network = _with_new_adapters(network, adapters)
    elif not network.spec:
        raise InputError(
            f"{checkpoint} holds a plain HSNet head, with no adapters. Use the method 'hsnet', "
            "or add new adapters with adapters='zero'."
        )
    elif adapters == "removed":
        network = network.with_adapters(None, nn.ModuleList())
    size = record["image_size"] if image_size is None else image_size
    method = DFN(network, size, steps, lr, loss, vote, batch_size, record.get("training"))
    method.record["adapters"] = adapters
    return method


def _with_new_adapters(network: Network, initialiser: str) -> Network:
    spec = network.spec or AdapterSpec()
    adapters = network.new_adapters(spec).requires_grad_(False)
    for weight in adapters.parameters():
        INITIALISERS[initialiser](weight)
    return network.with_adapters(spec, adapters)
