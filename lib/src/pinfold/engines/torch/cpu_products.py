"""Float32 matrix products on an x86 CPU, computed by oneDNN.

torch sends them to MKL, which uses no AVX-512 on AMD processors and so takes twice as long there.
torch ships oneDNN too, but has no switch that sends full-precision products to it.
"""

import functools
import warnings
from typing import Any

import torch

_SMALLEST_SIDE = 128
"""The shortest side of a product that oneDNN takes. It compiles a kernel for every new shape."""


@functools.cache
def use_onednn_for_products() -> Any:
    """Replace the CPU kernels of `mm` and `addmm` in this process, where torch has MKL.

    They stay replaced while the returned library lives, and the cache keeps it alive.
    """
    if not _has_both_libraries():
        return None
    usual_mm, usual_addmm = (torch.library.get_kernel(f"aten::{n}", "CPU") for n in ("mm", "addmm"))

    usual_mm_out = torch.library.get_kernel("aten::mm.out", "CPU")

    def mm_out(keys: Any, left: Any, right: Any, *, out: Any) -> Any:
        """Multiply into a given tensor, as compiled blocks do."""
        is_ready = out.dtype == left.dtype and out.shape == (*left.shape[:1], *right.shape[1:])
        if is_ready and _suits_onednn(left, right):
            return out.copy_(_product(left, right, None))
        return usual_mm_out.call_boxed(keys, left, right, out=out)

    def mm(keys: Any, left: Any, right: Any) -> Any:
        if _suits_onednn(left, right):
            return _product(left, right, None)
        return usual_mm.call_boxed(keys, left, right)

    def addmm(keys: Any, bias: Any, left: Any, right: Any, beta: Any = 1, alpha: Any = 1) -> Any:
        is_linear_layer = beta == alpha == 1 and bias.shape == right.shape[1:]
        if is_linear_layer and bias.dtype == torch.float32 and _suits_onednn(left, right):
            return _product(left, right, bias.contiguous())
        return usual_addmm.call_boxed(keys, bias, left, right, beta=beta, alpha=alpha)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl("mm", mm, "CPU", with_keyset=True)
        library.impl("mm.out", mm_out, "CPU", with_keyset=True)
        library.impl("addmm", addmm, "CPU", with_keyset=True)
    return library


def speed_up_linear_layers(model: Any, rows: int, frees_weights: bool) -> None:
    """Send the linear layers of a model that is not trained to oneDNN, where torch has MKL.

    With `frees_weights`, each weight is replaced by a copy in the layout that is fastest for this
    many rows. That suits only a family which reads no layer's weight from outside the layer.
    """
    embeddings = model.get_input_embeddings().weight
    for module in model.modules() if _has_both_libraries() else ():
        if type(module) is torch.nn.Linear and module.weight.dtype == torch.float32:
            weight = module.weight.detach()
            if frees_weights:
                weight = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
                if module.weight is not embeddings:
                    module.weight.data = torch.zeros(()).expand(module.weight.shape)
            module.forward = functools.partial(_linear, weight, module.bias)


def restore_linear_layers(model: Any) -> None:
    """Let go of the weights that `speed_up_linear_layers` has bound."""
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            vars(module).pop("forward", None)


def _linear(weight: Any, bias: Any, inputs: Any) -> Any:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _has_both_libraries() -> bool:
    return bool(torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available())


def _suits_onednn(left: Any, right: Any) -> bool:
    return bool(
        left.dtype == right.dtype == torch.float32
        and left.ndim == right.ndim == 2
        and left.shape[1] == right.shape[0]
        and min(*left.shape, *right.shape) >= _SMALLEST_SIDE
        # oneDNN reads other strides with a reference kernel, which is hundreds of times slower.
        and (right.is_contiguous() or right.T.is_contiguous())
    )


def _product(left: Any, right: Any, bias: Any) -> Any:
    return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")
