"""What a torch task's model may use of the harness. Importing it imports torch."""

from pinfold.engines.torch.attention import PackedRows

__all__ = ["PackedRows"]
