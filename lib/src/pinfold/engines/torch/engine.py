"""The steps, evaluations and checkpoints of a torch model."""

import abc
import collections
import contextlib
import functools
import itertools
import math
import pkgutil
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from pinfold.data.batching.prepare import Prepared
from pinfold.engines import processor
from pinfold.engines.engine import Loaded, Pending, RankInfo
from pinfold.engines.torch import devices, probes
from pinfold.engines.torch.batches import Batch, Batches, weight_of
from pinfold.engines.torch.devices import summed, whole
from pinfold.engines.torch.layout import Layout
from pinfold.engines.torch.optimizer import Stepper, Trained
from pinfold.engines.torch.outliers import Outliers
from pinfold.engines.torch.spreading import accumulating, replicated, spread, uses_autocast
from pinfold.engines.torch.storage import checkpoint_errors, saved_weights, sha256_of, start_saving
from pinfold.models.export.tensors import LazyWeights
from pinfold.models.export.verify import checked_places
from pinfold.nodes.train.spec.data import is_trained_on
from pinfold.nodes.train.spec.run import Run
from pinfold.store.location import Location
from pinfold.store.records import EngineSetup


@contextlib.contextmanager
def open_torch(run: Run, rank_info: RankInfo) -> Iterator["TorchEngine"]:
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    yield pkgutil.resolve_name(run.trainer)(run, rank_info)


class TorchEngine(abc.ABC):
    """The base of the engines on torch. Its model's `forward` takes a batch and returns sums."""

    def __init__(self, run: Run, rank_info: RankInfo) -> None:
        self._run, self._rank_info, self._ranks = run, rank_info, rank_info.placement.ranks
        self._device = devices.start_torch(rank_info, run.execution.deterministic)
        if run.execution.compile:
            devices.require_compiler(self._device)
        self._layout = layout = Layout.of(run, rank_info.rank, self._ranks, self._device)
        is_gpu = self._device.type == "cuda"
        # If FSDP's freed buffers were kept, the heap would be several times what is in use.
        if not (is_gpu or layout.is_sharded):
            processor.keep_freed_memory()
        self._batches = Batches(run, layout.row_group, layout.row_groups, is_gpu)
        self.model = self._build()
        # Under an adapter, the other weights are in no checkpoint.
        trainable = [name for name, tensor in self.model.named_parameters() if tensor.requires_grad]
        self._saved = trainable if run.adapter else list(self.model.state_dict())
        for name, trained in self._trainable().items():
            trained.tensor.requires_grad_(not run.optimizer.treatment(name).frozen)
        spread(self.model, run, layout)
        self._place(self.model, run.model.weights)
        self._uses_autocast = uses_autocast(self.model, run, layout)
        self._caller = replicated(self.model, run, layout)
        window = run.optimizer.skip_outliers
        self._outliers = Outliers(window, self._device) if window else None
        self.step = 0

    @abc.abstractmethod
    def _build(self) -> Any: ...

    @abc.abstractmethod
    def _place(self, model: Any, weights: str | None) -> None:
        """Put the first weights of a model that has been spread on this rank's device."""

    @abc.abstractmethod
    def _trainable(self) -> dict[str, Trained]:
        """Return the trainable parameters, under the names that optimizer groups match."""

    @abc.abstractmethod
    def _logits(self, row: Any, places: Any) -> Any:
        """Return a row's logits at these places, computed in float32."""

    def _pieces(self, batch: Batch) -> list[Batch]:
        """Split a microbatch into what the model takes at once, equally often on every rank."""
        return [batch]

    def _weight(self, batch: Batch) -> float:
        return weight_of(batch)

    def _microbatches(self, data: Prepared, steps: Iterable[int]) -> Iterator[Batch]:
        return self._batches.training(data, steps)

    def _resume_training(self, model: Any) -> None:
        model.train()

    def describe(self) -> EngineSetup:
        run, layout = self._run, self._layout
        return {
            "microbatch": self._batches.microbatch,
            "mesh": [layout.copies, layout.shards, layout.tensor],
            "compiled": run.execution.compile,
            "hardware": devices.describe_hardware(
                self._device, self._ranks, run.train.compute_type
            ),
        }

    def initialize(self) -> None:
        """Create the optimizer. Training starts from the weights that the model was built with."""
        self._stepper = Stepper(self._run, self._trainable())

    def load(self, source: str, what: Loaded) -> None:
        if what != "export":
            self.initialize()
        with checkpoint_errors():
            if what == "state" and (extras := self._stepper.extras):
                saved: dict[str, Any] = {"extras": ()}
                dcp.load(saved, checkpoint_id=source)
                extras.restore(*saved["extras"])
            weights: dict[str, Any] = {"model": self._weights(self.model)}
            state = self._state() if what == "state" else weights
            dcp.load(state, checkpoint_id=source)
        self.step = state.get("step", 0)

    def save(self, target: str) -> Callable[[], object]:
        extras = {"extras": self._stepper.extras.saved()} if self._stepper.extras else {}
        return start_saving(self._state() | extras, target)

    def weights_sha256(self) -> str:
        return sha256_of(
            (name, whole(tensor)) for name, tensor in self._weights(self.model).items()
        )

    def saved_sha256(self, source: str) -> str:
        return sha256_of(saved_weights(source, self._saved))

    def updates(self, data: Prepared) -> Iterator[Mapping[str, float]]:
        steps = range(self.step + 1, self._run.train.total_steps + 1)
        batches = self._microbatches(data, steps)
        for step in steps:
            started = time.perf_counter()
            parts = list(itertools.islice(batches, self._batches.accumulation))
            waited = time.perf_counter() - started
            if step == self._run.execution.capture_step:
                self._capture(step, parts)
            weight, waited = summed([sum(map(self._weight, parts)), waited])
            with torch.profiler.record_function(f"step {step}"):
                read = self._update(step, self._gradients(step, parts, weight), weight)
            self.step = step
            speed = {
                "throughput/data_seconds": round(waited / self._ranks, 5),
                "throughput/peak_memory_gib": round(probes.peak_memory_gib(self._device), 3),
            }
            yield Pending(functools.partial(self._step_metrics, read, speed))

    def evaluate(self, data: Prepared) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for split in itertools.filterfalse(is_trained_on, {**data.packed, **data.raw}):
            sums: dict[str, float] = collections.defaultdict(float)
            weight = 0.0
            with self._evaluating(self.model), self._precision():
                for batch, counts in self._batches.validation(data, split):
                    weight += weight_of(batch) * counts
                    for piece in self._pieces(batch):
                        for name, value in self.model(self._placed(piece)).items():
                            sums[name] += float(value) if counts else 0.0
            prefix = "eval" if split == "validation" else f"eval/{split.replace('.', '/')}"
            metrics |= means(prefix, sums, summed([weight])[0])
        return metrics

    def probe(self, data: Prepared) -> dict[str, float]:
        batches = self._microbatches(data, itertools.count(1))
        rate = probes.batches_per_second(batches, self._run.execution.loader_workers)
        rows = rate * self._batches.microbatch
        speeds = {"loader_samples_per_second": summed([rows / self._layout.tensor])[0]}
        if self._ranks > 1:
            speeds["allreduce_gb_per_second"] = probes.allreduce_gb_per_second(self._device)
        return speeds

    @contextlib.contextmanager
    def profiling(self, folder: Path) -> Iterator[None]:
        with torch.profiler.profile() as profiler:
            yield
        profiler.export_chrome_trace(str(folder / f"to-step-{self.step}.trace.json"))

    def hugging_face_weights(self) -> Mapping[str, Any]:
        return lazily(self.model.state_dict())

    def logits(self, tokens: Any) -> Any:
        with self._evaluating(self.model):
            row = torch.tensor(np.asarray(tokens), dtype=torch.int64, device=self._device)
            return self._logits(row[None], checked_places(len(row)).tolist()).float().cpu().numpy()

    def _weights(self, model: Any) -> dict[str, Any]:
        tensors = model.state_dict()
        return {name: tensors[name] for name in self._saved}

    def _state(self) -> dict[str, Any]:
        """Return the very tensors that training uses, so that loading fills them in place."""
        states = {
            name: self._stepper.state_of(tensor) for name, tensor in self.model.named_parameters()
        }
        state = {
            "model": self._weights(self.model),
            "optimizer": {name: moments for name, moments in states.items() if moments},
            "step": self.step,
        }
        return state | ({"outliers": self._outliers.state} if self._outliers else {})

    def _gradients(self, step: int, parts: list[Batch], weight: float) -> dict[str, Any]:
        """Accumulate the gradient of the mean loss over all the step's targets, and return sums.

        The mean does not depend on how the targets fall into microbatches. Ranks that split tensors
        count the same rows, so that `weight`, the sums and the ranks are all too large alike.
        """
        sums: dict[str, Any] = collections.defaultdict(float)
        for place, batch in zip(self._batches.places(step), parts, strict=False):
            # Dropout and the like go by the place in the run, so they need no saved state.
            seed = np.random.SeedSequence([self._run.train.seed, place]).generate_state(1)
            torch.manual_seed(int(seed[0]))
            for piece in (pieces := self._pieces(batch)):
                is_last = batch is parts[-1] and piece is pieces[-1]
                with accumulating(self._caller, self._run, is_last):
                    with self._precision():
                        outputs = self._caller(self._placed(piece))
                    # DDP and FSDP take the mean over the ranks.
                    (outputs["loss"] * (self._ranks / (weight or 1))).backward()
                for name, value in outputs.items():
                    sums[name] += value.detach()
        return sums

    def _update(
        self, step: int, sums: dict[str, Any], weight: float
    ) -> Callable[[], dict[str, float]]:
        """Apply the gradients, and return a function that reads the step's metrics."""
        settings, lr = self._run.optimizer, self._run.lr_at(step)
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), settings.clip or math.inf)
        totals = devices.summed_on_device(list(sums.values()), self._device)
        metrics = dict(zip(sums, totals / (weight or 1), strict=True))
        metrics["grad_norm"] = devices.gathered(norm).to(totals)
        is_skipped = self._is_skipped(torch.stack([metrics["loss"], metrics["grad_norm"]]))
        if is_skipped is not None:
            metrics["skipped"] = is_skipped.to(totals)
        names = [f"train/{name}" for name in metrics]
        fetch = devices.on_their_way(torch.stack(list(metrics.values())))
        self._stepper.step(lr, is_skipped)
        self.model.zero_grad()
        return lambda: dict(zip(names, fetch(), strict=True)) | {"train/lr": lr}

    def _is_skipped(self, loss_and_norm: Any) -> Any:
        """Return a flag on the device that says whether to skip a step, or None if none ever is."""
        is_nonfinite = (
            ~loss_and_norm.isfinite().all() if self._run.optimizer.skip_nonfinite else None
        )
        if not self._outliers:
            return is_nonfinite
        if is_nonfinite is None:
            return self._outliers.observe(loss_and_norm)
        return is_nonfinite | self._outliers.observe(loss_and_norm, is_ignored=is_nonfinite)

    def _step_metrics(
        self, read: Callable[[], dict[str, float]], speed: dict[str, float]
    ) -> dict[str, float]:
        return read() | speed

    def _capture(self, step: int, parts: list[Batch]) -> None:
        """Save a step's tensors from an extra pass over one row, which leaves the run unchanged."""
        rows = self._run.objective_settings.replies_per_example or 1
        row = {name: values[:rows] for name, values in parts[0].items()}
        watched = self.model if self._rank_info.rank == 0 else torch.nn.Identity()
        with torch.compiler.set_stance("force_eager"), probes.capturing(watched) as tensors:
            self._gradients(step, [row], summed([self._weight(row)])[0])
        for name, parameter in self.model.named_parameters():
            if parameter.grad is not None:
                pair = {name: whole(parameter), f"{name}_gradient": whole(parameter.grad)}
                tensors |= pair if self._rank_info.rank == 0 else {}
        if self._rank_info.folder and self._rank_info.rank == 0:
            with (Location.parse(self._rank_info.folder) / "capture").adding() as folder:
                save_file(tensors, folder / f"step-{step}.safetensors")
        self.model.zero_grad()

    @contextlib.contextmanager
    def _evaluating(self, model: Any) -> Iterator[None]:
        """Evaluate without compiling, since each size of batch would need its own program."""
        model.eval()
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
        self._resume_training(model)
        if hasattr(model, "reshard"):
            model.reshard()

    def _precision(self) -> Any:
        # The cache would keep a copy of every block that FSDP has gathered, and so the whole model.
        return torch.autocast(
            self._device.type,
            torch.bfloat16,
            enabled=self._uses_autocast,
            cache_enabled=not self._layout.is_sharded,
        )

    def _placed(self, batch: Batch) -> Any:
        return {name: value.to(self._device, non_blocking=True) for name, value in batch.items()}


def means(prefix: str, sums: Mapping[str, Any], weight: float) -> dict[str, float]:
    totals = zip(sums, summed([float(value) for value in sums.values()]), strict=True)
    return {f"{prefix}/{name}": total / (weight or 1) for name, total in totals}


def lazily(tensors: Mapping[str, Any]) -> LazyWeights:
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    return LazyWeights(shapes, lambda name: whole(tensors[name]).numpy())
