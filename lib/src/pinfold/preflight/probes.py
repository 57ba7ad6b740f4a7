"""The ways to carry out a run that `tune` tries. None of them changes the run's id."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from pinfold.nodes.train.spec.run import Run
from pinfold.preflight.fitting import Fit
from pinfold.preflight.kernels import KERNEL_NEEDS, loss_kernel
from pinfold.spec.model import divisor_list

SETTINGS = {
    "attention": ("execution.attention",),
    "loss": ("execution.loss_kernel",),
    "compile": ("execution.compile",),
    "checkpointing": ("execution.gradient_checkpointing", "execution.recompute"),
    "microbatch": ("execution.microbatch",),
    "mesh": ("execution.mesh",),
    "reduce": ("execution.reduce_once",),
    "overlap": ("execution.overlap",),
}
_CHECKPOINTING = ((True, "all"), (True, "mlp"), (True, "elementwise"), (False, "all"))
_XLA_FLAGS = {
    "cpu": ["--xla_cpu_prefer_vector_width=512", "--xla_cpu_multi_thread_eigen=false"],
    "gpu": ["--xla_gpu_enable_triton_gemm=false"],
    "tpu": [],
}


@dataclass(frozen=True)
class Probe:
    changes: dict[str, object] = field(default_factory=dict)
    xla_flags: str = ""

    def __or__(self, other: "Probe") -> "Probe":
        return Probe(self.changes | other.changes, other.xla_flags or self.xla_flags)

    @property
    def options(self) -> list[str]:
        """The changes as command-line options of `launch.py`."""
        words = []
        for path, value in self.changes.items():
            name, text = path.removeprefix("execution."), str(value).lower()
            has_flag = name in ("attention", "microbatch", "compile")
            words += [f"--{name}", text] if has_flag else ["--set", f"{path}={text}"]
        return words

    def __str__(self) -> str:
        variable = [f"XLA_FLAGS={shlex.quote(self.xla_flags)}"] if self.xla_flags else []
        return " ".join([*variable, *self.options]) or "as given"


def applies(axis: str, run: Run) -> bool:
    is_xla = run.traits.compiler == "xla"
    only_if = {"attention": run.traits.has_attention_kernels, "xla": is_xla, "compile": not is_xla}
    takes_trees = is_xla and run.takes_trees
    only_if["loss"] = not (run.torch or takes_trees or run.needs_all_logits)
    only_if["reduce"] = not takes_trees
    return only_if.get(axis, True)


def alternatives(
    axis: str, found: Fit, kernel: str, per_node: int, xla_flags: Sequence[str] | None
) -> list[Probe]:
    """Return the probes along one axis, for a run fitted as `found` with attention `kernel`."""
    run, platform, devices = found.run, found.hardware.platform, found.hardware.devices or 1
    if axis == "xla":
        return [Probe(xla_flags=flags) for flags in xla_flags or _XLA_FLAGS[platform]]
    if axis == "mesh":
        return _meshes(found, devices, per_node)
    if axis == "checkpointing":
        return _checkpointing(run)
    is_xla, setting = run.traits.compiler == "xla", SETTINGS[axis][0]
    accumulates = found.microbatch * devices < run.train.batch_size * run.execution.mesh.tensor
    # `reduce` and `overlap` change nothing unless work is spread. torch's DDP always does both.
    is_spread = devices > 1 and (
        is_xla or run.execution.mesh.sizes(devices, run.model.width)[1] > 1
    )
    if axis in ("reduce", "overlap") and not (
        is_spread and (accumulates if axis == "reduce" else platform == "gpu" or not is_xla)
    ):
        return []
    values: list[object]
    if axis == "attention":
        fused = [name for name, (needed, _) in KERNEL_NEEDS.items() if needed == platform]
        left_out = (kernel, "fa4") if run.execution.deterministic else (kernel,)
        values = [name for name in (*fused, "jax_flash", "vanilla") if name not in left_out]
    elif axis == "loss":
        kernels = ["fused", "plain"]
        if is_xla and platform == "gpu":
            kernels.append("batched_xla")
        values = [name for name in kernels if name != loss_kernel(run, platform)]
    elif axis == "microbatch":
        sizes = divisor_list(max(1, run.train.batch_size * run.execution.mesh.tensor // devices))
        smaller, larger = (
            [n for n in sizes if n <= found.microbatch // 2],
            [n for n in sizes if n > found.microbatch],
        )
        values = [*smaller[-1:], *larger[:1]]
    else:
        values = [not run.get(setting)]
    return [Probe({setting: value}) for value in values]


def _checkpointing(run: Run) -> list[Probe]:
    """Return the other ways of gradient checkpointing.

    An experiment's own JAX model has no parts that we know, so it recomputes all or nothing.
    """
    ways = [way for way in _CHECKPOINTING if way[1] == "all" or not run.jax]
    settings = (zip(SETTINGS["checkpointing"], way, strict=True) for way in ways)
    changes = ({path: value for path, value in way if run.get(path) != value} for way in settings)
    return [Probe(dict(change)) for change in changes if change]


def _meshes(fitted: Fit, devices: int, per_node: int) -> list[Probe]:
    """Return the other meshes: sharded over all, within a node, not at all, and heads halved."""
    shapes = [(1, devices, 1), (devices // per_node, per_node, 1), (devices, 1, 1)]
    shapes += [(1, devices // 2, 2)] if devices % 2 == 0 and fitted.run.splits_tensors else []
    present = fitted.run.execution.mesh.sizes(devices, fitted.run.model.width)
    paths = [f"execution.mesh.{name}" for name in ("data", "fsdp", "tensor")]
    return [Probe(dict(zip(paths, s, strict=True))) for s in dict.fromkeys(shapes) if s != present]


Axis = Literal[
    "attention",
    "loss",
    "compile",
    "checkpointing",
    "microbatch",
    "mesh",
    "reduce",
    "overlap",
    "xla",
]
"""The axes that `tune` varies, in this order."""
