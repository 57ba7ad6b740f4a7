"""The baseline for pinfold's speed: a plain transformers loop, under `torch.compile`."""

import torch
import transformers

from pinfold.doctor.check import Figures, Setting, median_seconds
from pinfold.doctor.models import TIMED_STEPS, wide_run
from pinfold.doctor.with_torch import DEVICE, HAS_GPU, teraflops
from pinfold.machine import process_peak_gib
from pinfold.spec.accelerators import peak_flops_of


def speed(setting: Setting) -> Figures:
    run = wide_run(setting.scratch, "torch", "gpu" if HAS_GPU else "cpu", 1)
    shape, train = run.model, run.train
    config = transformers.Qwen3Config(
        vocab_size=shape.vocab_size,
        hidden_size=shape.width,
        intermediate_size=shape.mlp_width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.effective_kv_heads,
        head_dim=shape.effective_head_size,
        use_cache=False,
    )
    with torch.device(DEVICE):
        model = torch.compile(transformers.Qwen3ForCausalLM(config))
        tokens = torch.randint(shape.vocab_size, (train.batch_size, train.seq_len))
    optimizer = torch.optim.AdamW(model.parameters(), run.optimizer.lr, fused=True)

    def step() -> None:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=HAS_GPU):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    rate = train.tokens_per_step / median_seconds(step, TIMED_STEPS)
    peak = peak_flops_of(torch.cuda.get_device_name()) if HAS_GPU else teraflops("cpu") * 1e12
    memory = torch.cuda.max_memory_allocated() / 2**30 if HAS_GPU else process_peak_gib()
    return {
        "tokens_per_second": round(rate),
        "mfu": peak and rate * run.flops_per_token / peak,
        "peak_memory_gib": memory,
    }
