"""The shape of a decoder-only transformer, and what follows from it."""

import math
import re
from typing import Annotated

from pinfold.spec.base import Spec
from pinfold.spec.components import check_options
from pinfold.spec.errors import InputError, brief
from pinfold.spec.field_types import Count, Positive, Range, Use
from pinfold.spec.inventory import Parameter, counted
from pinfold.spec.node import is_reference
from pinfold.spec.paths import check_path

Dimension = Annotated[int, Range(at_least=1, at_most=2**24)]
FAMILIES = ("qwen3", "llama", "olmo3", "qwen2", "mistral")
"""The built-in families. Both engines have them, and the harness knows their shapes."""
EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_ONLY_OURS = ("norm_eps", "rope_theta", "rope_scaling", "sliding_window")
_NOT_CUSTOM = ("kv_heads", "head_size", "tie_embeddings", "config", *_ONLY_OURS)


class RopeScaling(Spec):
    """Llama 3's rescaling of the slow rotary frequencies. The defaults are Llama 3.1's."""

    section = "model.rope_scaling"

    factor: Annotated[float, Range(at_least=1)] = 8.0
    low_frequency: Positive = 1.0
    high_frequency: Positive = 4.0
    original_length: Count = 8192

    def _check(self) -> None:
        if self.high_frequency <= self.low_frequency:
            raise InputError(
                f"model.rope_scaling.high_frequency ({self.high_frequency}) must be above "
                f"low_frequency ({self.low_frequency})."
            )


class Transformer(Spec):
    """The shape of a decoder-only transformer.

    `llama` has RMSNorm, SwiGLU, rotary positions and no biases. `qwen3` adds per-head QK-norm.
    `olmo3` norms each sublayer's output instead of its input, and queries and keys at full width.
    `qwen2` has biases on queries, keys and values, and `mistral` may have a window. `custom` is
    whatever the experiment builds from the layers, widths and heads. Any other architecture is that
    `model_type` of transformers.
    """

    section = "model"

    architecture: str = "qwen3"
    weights: Annotated[str | None, Use.MODEL] = None
    """A Hugging Face model to start from: a folder, or `hf://OWNER/MODEL@COMMIT`."""
    layers: Dimension
    width: Dimension
    mlp_width: Dimension
    heads: Dimension
    kv_heads: Dimension | None = None
    """The number of key and value heads. Default: `heads`."""
    head_size: Dimension | None = None
    """The width of one attention head. Default: `width / heads`."""
    vocab_size: Annotated[int, Range(at_least=0, at_most=2**24)] = 0
    """The number of tokens in the vocabulary. Only a `custom` model may leave it at 0."""
    tie_embeddings: bool = False
    norm_eps: Positive = 1e-5
    rope_theta: Annotated[float, Range(above=1)] = 10_000.0
    rope_scaling: RopeScaling | None = None
    sliding_window: Count | None = None
    """How many tokens a layer sees. In `olmo3`, every fourth layer, and the last, sees all."""
    config: dict | None = None  # type: ignore[type-arg]
    """The rest of a transformers config. With it, transformers builds the model."""

    def _check(self) -> None:
        object.__setattr__(self, "architecture", self.architecture.lower())
        if not re.fullmatch(r"[\w-]+", self.architecture):
            raise InputError(
                f"model.architecture cannot be {brief(self.architecture)}. Choose from: "
                f"{', '.join(FAMILIES)}, custom; or with torch, any model_type of transformers."
            )
        if not (self.vocab_size or self.is_custom):
            raise InputError("model.vocab_size must be given, and at least 1.")
        for name in _NOT_CUSTOM if self.is_custom else ():
            if getattr(self, name) != getattr(Transformer, name):
                raise InputError(f"model.{name} does not apply to a custom model. Unset it.")
        if self.weights is not None:
            check_path(self.weights, "model.weights")
        if self.is_foreign:
            check_options(self.config or {}, "model.config")
            for name in _ONLY_OURS:
                if getattr(self, name) != getattr(Transformer, name):
                    raise InputError(
                        f"model.{name} does not reach this {self.architecture}, which transformers "
                        "builds. Unset it, and give that family's own setting in model.config."
                    )
            return
        if self.sliding_window and self.architecture not in ("olmo3", "mistral"):
            raise InputError(
                "Only olmo3 and mistral have a sliding window. Set model.sliding_window to none."
            )
        if self.rope_scaling and self.architecture == "olmo3":
            raise InputError(
                "transformers 4 and 5 scale an olmo3's positions differently. "
                "Set model.rope_scaling to none."
            )
        if self.head_size is None and self.width % self.heads:
            raise InputError(
                f"model.heads ({self.heads}) must divide model.width ({self.width}). "
                f"Choose from: {divisors(self.width)}; or set model.head_size."
            )
        if self.heads % self.effective_kv_heads:
            raise InputError(
                f"model.kv_heads ({self.kv_heads}) must divide model.heads ({self.heads}). "
                f"Choose from: {divisors(self.heads)}."
            )
        if self.effective_head_size % 2 and not self.is_custom:
            raise InputError(
                f"Rotary positions need an even head size, not {self.effective_head_size}. "
                "Change model.head_size, model.width or model.heads."
            )
        if self.architecture == "llama" and self.width % self.heads:
            raise InputError(
                f"transformers loads a llama only if model.heads ({self.heads}) divides "
                f"model.width ({self.width}). Choose from: {divisors(self.width)}."
            )

    @property
    def is_custom(self) -> bool:
        return self.architecture == "custom"

    @property
    def is_unknown(self) -> bool:
        """Whether this shape is a placeholder until another node has made the model's weights."""
        return self.vocab_size == 1 and is_reference(self.weights or "")

    @property
    def is_native(self) -> bool:
        return self.architecture in FAMILIES and (self.config is None or self.is_unknown)

    @property
    def is_foreign(self) -> bool:
        """Whether only transformers knows how to build the model."""
        return not (self.is_native or self.is_custom)

    @property
    def effective_kv_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def effective_head_size(self) -> int:
        return self.head_size or self.width // self.heads

    @property
    def parameters(self) -> int:
        """The exact number of trained values."""
        if self.is_foreign:
            return counted("of_family", self).total
        layer = sum(map(math.prod, self._layer_shapes.values()))
        return self.layers * layer + self.width + self.embedding_parameters

    @property
    def embedding_parameters(self) -> int:
        return self.vocab_size * self.width * (1 if self.tie_embeddings else 2)

    @property
    def non_embedding_parameters(self) -> int:
        """The N of scaling laws, as OLMo counts it: the output head is included."""
        if self.is_foreign:
            return counted("of_family", self).non_embedding
        return self.parameters - self.vocab_size * self.width * (not self.tie_embeddings)

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        """The shape of each projection in a layer, as its outputs and its inputs."""
        width, inner, size = self.width, self.mlp_width, self.effective_head_size
        queries, keys = self.heads * size, self.effective_kv_heads * size
        attention = {"q": (queries, width), "k": (keys, width), "v": (keys, width)}
        mlp = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        return attention | {"o": (width, queries)} | mlp

    @property
    def tensors(self) -> dict[str, Parameter]:
        """The tensors of a built-in family's model, under the names that an export gives them."""
        table = (self.vocab_size, self.width)
        return {
            EMBEDDINGS: Parameter(table, "embedding"),
            **{
                f"model.layers.{number}.{name}": Parameter(
                    shape, "matrix" if shape[1:] else "other"
                )
                for number in range(self.layers)
                for name, shape in self._layer_shapes.items()
            },
            "model.norm.weight": Parameter((self.width,), "other"),
            **({} if self.tie_embeddings else {HEAD: Parameter(table, "head")}),
        }

    @property
    def _layer_shapes(self) -> dict[str, tuple[int, ...]]:
        sides, is_olmo = self.projections, self.architecture == "olmo3"
        shapes: dict[str, tuple[int, ...]] = {
            f"{'self_attn' if len(name) == 1 else 'mlp'}.{name}_proj.weight": shape
            for name, shape in sides.items()
        }
        for norm in ("post_attention", "post_feedforward" if is_olmo else "input"):
            shapes[f"{norm}_layernorm.weight"] = (self.width,)
        for name in "qk" if self.has_qk_norm else "":
            size = sides[name][0] if is_olmo else self.effective_head_size
            shapes[f"self_attn.{name}_norm.weight"] = (size,)
        for name in "qkv" if self.architecture == "qwen2" else "":
            shapes[f"self_attn.{name}_proj.bias"] = sides[name][:1]
        return shapes

    @property
    def has_qk_norm(self) -> bool:
        return self.architecture in ("qwen3", "olmo3")

    @property
    def layer_types(self) -> list[str]:
        """The type of each layer's attention, as transformers names it."""
        full = {*range(3, self.layers, 4), self.layers - 1} if self.architecture == "olmo3" else ()
        return [
            "sliding_attention" if self.sliding_window and layer not in full else "full_attention"
            for layer in range(self.layers)
        ]

    @property
    def layer_matrix_parameters(self) -> int:
        attention = 2 * (self.heads + self.effective_kv_heads) * self.effective_head_size
        return self.width * (attention + 3 * self.mlp_width)

    def flops_per_token(self, seq_len: int) -> int:
        """Return the FLOPs of the forward and backward passes for one token.

        They are counted as PaLM does for MFU: with full attention, and no recomputation.
        """
        matrices = self.layers * self.layer_matrix_parameters + self.vocab_size * self.width
        if self.is_foreign:
            matrices = counted("of_family", self).multiplied
        attention = self.layers * self.heads * self.effective_head_size * seq_len
        return 6 * matrices + 12 * attention

    def resolved(self) -> "Transformer":
        """Return a copy with defaults spelled out, so that equal shapes give the same run id."""
        if not self.is_native:
            return self
        return self.replace(kv_heads=self.effective_kv_heads, head_size=self.effective_head_size)


def divisor_list(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def divisors(number: int) -> str:
    return ", ".join(map(str, divisor_list(number)))
