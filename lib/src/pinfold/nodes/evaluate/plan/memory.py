"""Whether a node's model and its key-value cache fit the node's devices, and with what batch."""

from pinfold.engines.registry import RUNTIMES
from pinfold.inference.sizing import Sizing
from pinfold.nodes.evaluate.spec import ModelNode
from pinfold.preflight.devices import GIB, GPU_MEMORY_SHARE, Hardware, local_hardware
from pinfold.preflight.forecast import Forecast
from pinfold.preflight.hardware import host_memory, torch_gpus
from pinfold.spec.cluster import Cluster
from pinfold.spec.model import Transformer


def forecast_memory(node: ModelNode, shape: Transformer, length: int, cluster: Cluster) -> Forecast:
    """Count the fullest device's memory, for texts that fill a context of this length."""
    hardware = _hardware(node, cluster)
    devices = min(hardware.devices or 1, shape.layers)
    sizing = Sizing(shape, node.dtype or "float32", hardware.platform, devices)
    free = hardware.memory_gib and hardware.memory_gib * GIB - sizing.weights
    batch = sizing.batch(length, free)
    texts = max(1, batch) if node.samplings else 1
    sizes = {
        "weights": sizing.weights,
        "cache": texts * sizing.cache(length),
        "working": sizing.working(length),
    }
    memory = {name: size / GIB for name, size in sizes.items()}
    total = sum(memory.values())
    parts = ", ".join(f"{name} {gib:,.1f}" for name, gib in memory.items())
    needs = f"{node.name} needs up to {total:,.1f} GiB on each of {devices} {hardware.kind}(s)"
    at_once = f", for {texts} texts of {length:,} tokens at once" if node.samplings else ""
    problem = (
        f"{needs} ({parts}), and one has {hardware.memory_gib or 0:,.1f} GiB usable. Set "
        'dtype="bfloat16" or a lower seq_len, or give it more devices, as in '
        'resources=pf.Resources(accelerator="H100:2").'
    )
    return {
        "memory_gib": total,
        "memory": memory,
        "fits": None if free is None else batch > 0,
        "microbatch": batch if node.samplings else None,
        "note": f"{needs} ({parts}){at_once}.",
        "problems": [] if batch else [problem],
    }


def _hardware(node: ModelNode, cluster: Cluster) -> Hardware:
    if device := cluster.device:
        share = GPU_MEMORY_SHARE if device.platform == "gpu" else 1
        return Hardware(device.platform, device.per_node, device.memory_gib * share, device.kind)
    if not cluster.is_this_machine:
        return Hardware("cpu", 1, cluster.memory_gib)
    here = torch_gpus(None) if node.engine == RUNTIMES["torch"] else local_hardware()
    return here if here.platform != "cpu" else Hardware("cpu", 1, host_memory() / GIB)
