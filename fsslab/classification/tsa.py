"""Task-specific adapters (Li, Liu and Bilen, 2022)."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fsslab.backbones.architectures import CUSTOM
from fsslab.backbones.bank import Bank
from fsslab.backbones.embedder import Embedder
from fsslab.classification.adapters import adapted_layers, attach
from fsslab.classification.method import Predictor, Support
from fsslab.classification.ncc import minimise_support_loss, read_losses
from fsslab.classification.pa import AlignedCentroids, Alignment
from fsslab.classification.tf32 import allow_tf32
from fsslab.data.images import read_image
from fsslab.errors import require_choice, require_count, require_positive
from fsslab.products import quick_products
from fsslab.protocols import ClassificationTask, LabelPrediction
from fsslab.runtime import choose_batch_size, seeded

RATES = {
    "residual-matrix": (0.05, 0.5),
    "residual-vector": (0.05, 1.0),
    "serial-matrix": (0.001, 0.01),
    "serial-vector": (0.05, 1.0),
}
"""Each form's published rate on seen, then on unseen domains."""

_MAX_BATCH_TASKS = 20
_MAX_BATCH_IMAGES = 1024
_ACTIVATION_COPIES = 2
"""The saved activations, and the temporaries of both passes."""
_ADAPTER_COPIES = 10
"""The adapters, their scaled copies and gradients, and Adadelta's state and temporaries."""


class TSA(Alignment):
    """Learns adapters in the frozen backbone, and the alignment after it, on the support loss.

    Args:
        form: A key of ``RATES``.
        lr: The adapters' rate, by default the published one.
        start: ``identity``, or ``random`` for N(0, 0.001²) drawn with ``seed``.
        chunk_size: Images of each task in one pass through the network.
        memory_gb: For each task's activations. Chunks beyond it are run again in the backward pass.
        tasks_per_batch: Tasks that an evaluation fine-tunes at once, each with its own adapters. By default it follows
            the free memory on CUDA, and is 1 elsewhere.
        tf32: Whether float32 convolutions and matmuls on CUDA use TensorFloat-32. With the batched GPU paths,
            ``precision="auto"`` turns it on.
    """

    name = "tsa"
    default_precision = "float32"  # bfloat16 costs it accuracy: see docs/performance.md
    supports_tf32 = True

    def __init__(
        self,
        bank: Bank,
        form: str = "residual-matrix",
        steps: int = 40,
        lr: float | None = None,
        seen: bool | None = None,
        start: str = "identity",
        seed: int = 0,
        chunk_size: int = 64,
        memory_gb: float = 3.0,
        tasks_per_batch: int | None = None,
        tf32: bool = False,
    ) -> None:
        super().__init__(bank, steps, lr, seen)
        require_choice("form", form, RATES)
        require_choice("start", start, ("identity", "random"))
        require_count("chunk_size", chunk_size)
        require_positive("memory_gb", memory_gb)
        if tasks_per_batch is not None:
            require_count("tasks_per_batch", tasks_per_batch)
        self.form = form
        self.start = start
        self.seed = seed
        self.chunk_size = chunk_size
        self.memory_gb = memory_gb
        self.tasks_per_batch = tasks_per_batch
        self.tf32 = tf32 and self.runtime.record == {"device": "cuda", "precision": "float32"}
        self.settings |= {"form": form, "start": start, "seed": seed, "chunk_size": chunk_size}
        self.settings |= {"tf32": True} if self.tf32 else {}
        self._templates = {member: attach(member.network, form, self.runtime) for member in bank.values()}
        self._memory_usages: dict[Embedder, _MemoryUsage] = {}

    @property
    def adapter_lr(self) -> float:
        return self.lr or RATES[self.form][not self.seen]

    def get_episode_batch_size(self, support_count: int) -> int:
        """Return how many tasks of at most ``support_count`` support images to pass to ``predict_batch``.

        It is 1 for a subclass that overrides ``_adapt``, which ``predict_batch`` does not call.
        """
        if type(self)._adapt is not TSA._adapt:
            return 1
        if self.tasks_per_batch is not None:
            return self.tasks_per_batch
        maximum = min(_MAX_BATCH_TASKS, _MAX_BATCH_IMAGES // support_count)
        if maximum <= 1 or self.runtime.device.type != "cuda" or not all(map(_is_builtin, self.bank.values())):
            return 1
        task_bytes = max(self._estimate_task_bytes(backbone, support_count) for backbone in self.bank.values())
        return choose_batch_size(self.runtime.device, task_bytes, maximum)

    @torch.inference_mode(False)
    @torch.no_grad()
    @quick_products()
    def predict_batch(self, tasks: Sequence[ClassificationTask]) -> list[LabelPrediction]:
        """Fine-tune on several tasks at once, each with its own adapters, and label their queries.

        Args:
            tasks: Tasks of any ways, shots and query counts. Smaller ones are padded, which does not affect them.

        Returns:
            For each task, the labels and details that ``fit`` and ``predict`` return for it, up to rounding.
        """
        supports, labels = zip(*(self._read(task.images, task.labels) for task in tasks), strict=True)
        indices_by_backbone = defaultdict(list)
        for index, support in enumerate(supports):
            indices_by_backbone[self._select(support)].append(index)
        predictions = {}
        for name, indices in indices_by_backbone.items():
            network, head, losses = self._fine_tune(self.bank[name], [supports[index] for index in indices])
            # The host resizes the queries while the device runs the queued steps.
            queries = [
                [read_image(query, supports[index].images.intensity_range) for query in tasks[index].queries]
                for index in indices
            ]
            with allow_tf32(self.tf32):
                embeddings = [network.finish(chunk) for chunk in network.compute_stems(queries, self.chunk_size)]
                logits = head(torch.cat(embeddings, 1)).cpu()
            read_losses(losses)
            details = {"lr": self.adapter_lr} | self._describe_adaptation(name, len(losses))
            for index, task_logits in zip(indices, logits, strict=True):
                classes = list(dict.fromkeys(labels[index]))
                class_indices = task_logits[: len(tasks[index].queries), : len(classes)].argmax(1).tolist()
                predictions[index] = LabelPrediction([classes[i] for i in class_indices], dict(details))
        return [predictions[index] for index in range(len(tasks))]

    def _adapt(self, backbone: Embedder, support: Support) -> Predictor:
        network, head, losses = self._fine_tune(backbone, [support])
        return Predictor(network, head.select_task(0), {"lr": self.adapter_lr}, read_losses(losses))

    @torch.no_grad()
    def _fine_tune(
        self, backbone: Embedder, supports: Sequence[Support]
    ) -> tuple["AdaptedNetwork", AlignedCentroids, Tensor]:
        """Return the tasks' network and head, and their (steps, task_count) losses, without waiting for the device."""
        network = self._create_network(backbone, len(supports))
        matrices = torch.eye(backbone.width, device=self.runtime.device).repeat(len(supports), 1, 1)
        targets = _stack_padded([support.targets for support in supports])
        groups = [
            {"params": network.adapters, "lr": self.adapter_lr},
            {"params": [matrices], "lr": self.alignment_rate},
        ]
        with allow_tf32(self.tf32):
            chunks = list(network.compute_stems([support.images for support in supports], self.chunk_size))
            saved_count = 1 if len(chunks) == 1 else self._count_saved_chunks(backbone)
            recompute = partial(checkpoint, network.finish, use_reentrant=False, preserve_rng_state=False)

            def embed() -> Tensor:
                embeddings = [network.finish(chunk) for chunk in chunks[:saved_count]]
                return torch.cat(embeddings + [recompute(chunk) for chunk in chunks[saved_count:]], 1)

            is_replayable = _is_builtin(backbone)
            losses = minimise_support_loss(lambda: embed() @ matrices.mT, targets, groups, self.steps, is_replayable)
            return network, AlignedCentroids.of(matrices, embed(), targets), losses

    def _create_network(self, backbone: Embedder, task_count: int) -> "AdaptedNetwork":
        """Return a copy of the backbone in which every task has the same initial adapters."""
        stem, template = self._templates[backbone]
        body = copy.deepcopy(template)
        with seeded(self.seed):
            for layer in adapted_layers(body):
                tensors = layer.starts()
                if self.start == "random":
                    tensors = [0.001 * torch.randn_like(tensor) for tensor in tensors]
                layer.tensors = [torch.stack([tensor.to(self.runtime.device)] * task_count) for tensor in tensors]
        return AdaptedNetwork(backbone, stem, body, task_count, self.tf32)

    def _get_memory_usage(self, backbone: Embedder) -> "_MemoryUsage":
        if backbone not in self._memory_usages:
            self._memory_usages[backbone] = _measure_memory_usage(self._create_network(backbone, 1))
        return self._memory_usages[backbone]

    def _count_saved_chunks(self, backbone: Embedder) -> int:
        """Return how many chunks of a task can keep their activations within ``memory_gb``."""
        usage = self._get_memory_usage(backbone)
        return int(self.memory_gb * 2**30 // (usage.pass_bytes + self.chunk_size * usage.image_bytes))

    def _estimate_task_bytes(self, backbone: Embedder, support_count: int) -> int:
        usage = self._get_memory_usage(backbone)
        image_count = min(support_count, (self._count_saved_chunks(backbone) + 1) * self.chunk_size)
        return _ACTIVATION_COPIES * image_count * usage.image_bytes + _ADAPTER_COPIES * usage.adapter_bytes


@dataclass
class AdaptedNetwork:
    """A frozen ``stem``, and a ``body`` that has adapters for each of ``task_count`` tasks."""

    backbone: Embedder
    stem: nn.Module
    body: nn.Module
    task_count: int = 1
    tf32: bool = False

    @property
    def adapters(self) -> list[Tensor]:
        return [tensor for layer in adapted_layers(self.body) for tensor in layer.tensors]

    def compute_stems(self, images_by_task: Sequence[Sequence[np.ndarray]], chunk_size: int) -> Iterator[Tensor]:
        """Yield the stem's output for up to ``chunk_size`` images of every task at a time, task by task.

        A task with fewer images than the largest is padded with its first image.
        """
        image_count = max(map(len, images_by_task))
        padded = [[*images, *[images[0]] * (image_count - len(images))] for images in images_by_task]
        for start in range(0, image_count, chunk_size):
            yield self.stem(torch.cat([self.backbone.batch(images[start : start + chunk_size]) for images in padded]))

    def finish(self, stem_output: Tensor) -> Tensor:
        """Return the float32 embeddings of one chunk, of shape (task_count, image_count, width)."""
        return self.body(stem_output).flatten(1).float().unflatten(0, (self.task_count, -1))

    def __call__(self, images: Sequence[np.ndarray]) -> Tensor:
        """Return the (image_count, width) embeddings of ``images``. The network must have one task."""
        with allow_tf32(self.tf32):
            return self.finish(self.stem(self.backbone.batch(images))).squeeze(0)


@dataclass(frozen=True)
class _MemoryUsage:
    """What autograd saves for each pass and for each image in it, and the size of one task's adapters."""

    pass_bytes: int
    image_bytes: int
    adapter_bytes: int


@torch.inference_mode(False)
@torch.enable_grad()
def _measure_memory_usage(network: AdaptedNetwork) -> _MemoryUsage:
    image = np.zeros((*network.backbone.preprocessing.size, 3), np.uint8)

    def count_saved_bytes(image_count: int) -> int:
        saved: dict[int, Tensor] = {}
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: saved.setdefault(tensor.data_ptr(), tensor.detach()), lambda tensor: tensor
        ):
            network([image] * image_count)
        return sum(tensor.nbytes for tensor in saved.values())

    adapter_bytes = sum(adapter.requires_grad_().nbytes for adapter in network.adapters)
    single_image_bytes = count_saved_bytes(1)
    image_bytes = count_saved_bytes(2) - single_image_bytes
    return _MemoryUsage(single_image_bytes - image_bytes, image_bytes, adapter_bytes)


def _is_builtin(backbone: Embedder) -> bool:
    """A user's module may do what a CUDA graph cannot record, or move images out of the first dimension."""
    return backbone.architecture != CUSTOM


def _stack_padded(matrices: Sequence[Tensor]) -> Tensor:
    """Stack matrices, after padding them with zeros to the largest row and column counts."""
    row_count = max(matrix.shape[0] for matrix in matrices)
    column_count = max(matrix.shape[1] for matrix in matrices)
    return torch.stack(
        [F.pad(matrix, (0, column_count - matrix.shape[1], 0, row_count - matrix.shape[0])) for matrix in matrices]
    )
