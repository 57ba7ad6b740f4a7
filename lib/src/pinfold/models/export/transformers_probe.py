"""A script: load the export that its argument names as a user would, and write what it gives.

It runs where only torch, transformers and PEFT are installed, in a folder that holds `probe.json`.
"""

import json
import sys
from pathlib import Path


def main(folder: str) -> None:
    import numpy as np
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    probe = json.loads(Path("probe.json").read_bytes())
    tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True)
    model, loading = AutoModelForCausalLM.from_pretrained(
        folder, local_files_only=True, output_loading_info=True
    )
    models = {"merged": model}
    if probe["base"]:
        from peft import PeftModel

        base = AutoModelForCausalLM.from_pretrained(**probe["base"], dtype=torch.float32)
        size = model.get_input_embeddings().num_embeddings
        if size != base.get_input_embeddings().num_embeddings:
            base.resize_token_embeddings(size, mean_resizing=False)
        models["adapter"] = PeftModel.from_pretrained(base, f"{folder}/adapter")
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        for variant in models.values():
            variant.set_attn_implementation("eager")  # The default attention drops the cap.
    with torch.inference_mode():
        tokens = torch.tensor([probe["tokens"]])
        logits = {
            name: variant(tokens).logits[0, probe["places"]].float().numpy()
            for name, variant in models.items()
        }
    np.savez("logits.npz", allow_pickle=False, **logits)
    report = {
        "ids": tokenizer(probe["text"])["input_ids"],
        "eos_token_id": tokenizer.eos_token_id,
        "stop_ids": model.generation_config.eos_token_id,
        "loading_problems": [f"{kind}: {item}" for kind in loading for item in loading[kind]],
    }
    Path("found.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1])
