"""The harness's helpers for a torch task's model. Importing this module imports torch."""

from pinfold.engines.torch.attention import PackedRows

__all__ = ["PackedRows"]
