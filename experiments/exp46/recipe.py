"""What the harness needs to know of the quantized decoder."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import pinfold as pf

Rule = Literal["static_6", "static_4", "mse", "mae", "abs_max"]
"""`static_6` is plain NVFP4. The last three are Four Over Six, each by its measure of error."""


class Recipe(pf.Task):
    rule: Rule | None = None
    """None quantizes nothing."""
    precise_blocks: int = 4
    """The last blocks, which are never quantized."""
    emulate_bfloat16: bool = False
    """Round what enters and leaves the other products, but multiply in float32, as CPUs prefer."""

    def build(self, run: pf.Run) -> Any:
        from decoder import Decoder

        return Decoder(run.model, self)

    def check(self, run: pf.Run) -> None:
        model = run.model
        if (model.architecture, model.tie_embeddings, model.rope_scaling) != ("qwen3", False, None):
            raise pf.InputError("This decoder is a qwen3 with no tied embeddings or RoPE scaling.")
        if not 0 <= self.precise_blocks < model.layers:
            raise pf.InputError(
                f"torch.options.precise_blocks must be from 0 to {model.layers - 1}, so that one "
                f"of the {model.layers} layers is left to quantize, not {self.precise_blocks}."
            )
        sizes = {
            path: run.get(path) for path in ("model.width", "model.mlp_width", "train.seq_len")
        }
        sizes["model.kv_heads times the head size"] = (
            model.effective_kv_heads * model.effective_head_size
        )
        for name, size in sizes.items():
            if self.rule and size % 16:
                raise pf.InputError(
                    f"NVFP4 has blocks of 16: {name} must be a multiple, not {size}."
                )

    def decays(self, name: str, parameter: Any) -> bool:
        return True

    def depends_on_placement(self, run: pf.Run) -> bool:
        """Quantizing rounds at random, and scales each tensor over its whole microbatch."""
        return self.rule is not None

    def summary(self, runs: Sequence[Mapping[str, Any]]) -> str:
        evaluated = [run for run in runs if run["final"].get("eval/loss") is not None]
        baselines = [
            (run["parameters"], run["final"]["eval/loss"])
            for run in evaluated
            if not run["options"]["rule"]
        ]
        width = max((len(run["name"]) for run in evaluated), default=0)
        lines = [f"{'':{width}}  eval/loss  gap to bf16  input error  weight error"]
        for run in evaluated:
            loss, *errors = (
                run["final"][f"eval/{n}"] for n in ("loss", "input_error", "weight_error")
            )
            own = [loss for size, loss in baselines if size == run["parameters"]]
            gap = f"{loss - own[0]:+.4f}" if len(own) == 1 else ""
            figures = f"{loss:9.4f}  {gap:>11}  {errors[0]:11.2e}  {errors[1]:12.2e}"
            lines.append(f"{run['name']:{width}}  {figures}")
        return "\n".join(lines) if evaluated else ""
