# A setting takes a node or a path where its type has the converted form.
# mypy: disable-error-code="arg-type, dict-item"
import pinfold as pf

SMOLLM = "hf://HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
SMALL = pf.Transformer(layers=2, width=64, mlp_width=256, heads=4, vocab_size=14)
SIZES = {
    "smoke": {"digits": 1, "taught": 24, "practised": 12, "held_out": 8},
    "laptop": {"digits": 2, "taught": 1500, "practised": 2000, "held_out": 256},
    "full": {"digits": 5, "taught": 2000, "practised": 200_000, "held_out": 2000},
}


def runs(scale: pf.Scale, seeds: int = 3) -> list[pf.Node]:
    """Does RL make a model better at sums that it has never seen, after a little SFT?"""
    is_full, digits = scale == "full", SIZES[scale]["digits"]
    data = pf.Artifact(name="sums", function="sums:write", options=SIZES[scale])
    sft_steps, sft_lr, rl_steps, rl_lr, prompts = {
        "smoke": (12, 1e-2, 2, 1e-3, 4),
        "laptop": (900, 5e-3, 120, 3e-4, 16),
        "full": (100, 1e-4, 1000, 3e-6, 64),
    }[scale]
    sft = pf.Run(
        name="sft",
        engine="torch",
        model=pf.pretrained(SMOLLM) if is_full else SMALL,
        sft=pf.Sft(),
        optimizer=pf.AdamW(lr=sft_lr),
        schedule=pf.Schedule(warmup=0.1, floor=0.1),
        data=pf.Data(train=data / "sft.jsonl", tokenizer=SMOLLM if is_full else data / "tokenizer"),
        train=pf.Training(
            steps=sft_steps,
            batch_size=8,
            seq_len=128 if is_full else 64,
            precision="bfloat16" if is_full else "float32",
        ),
        execution=pf.Execution(
            compile=is_full, gradient_checkpointing=False, devices=8 if is_full else None
        ),
    )
    rl = sft.replace(
        name="rl",
        model=pf.pretrained(sft),
        sft=None,
        rl=pf.Rl(reward="sums:is_right", group_size=8, max_tokens=digits + 2, chat=True),
        optimizer=pf.AdamW(lr=rl_lr, weight_decay=0),
        data=pf.Data(train=data / "rl.jsonl", validation=data / "held_out.jsonl", tokenizer=sft),
        train=sft.train.replace(steps=rl_steps, batch_size=prompts, evaluations=min(5, rl_steps)),
    )
    control = rl.override({"name": "control", "optimizer.lr": 0})
    if scale == "smoke":
        return [control, rl]

    def greedily(run: pf.Run) -> pf.Evaluate:
        answers = pf.Answers(source=data / "held_out.jsonl", chat=True, max_tokens=digits + 2)
        return pf.Evaluate(name=f"{run.name}-greedy", model=run, answers={"sums": answers})

    return [
        pf.compare(
            name="sampled", baseline=control, candidate=rl, metric="eval/reward", seeds=seeds
        ),
        pf.compare(
            name="greedy",
            baseline=greedily(control),
            candidate=greedily(rl),
            metric="eval/answers/sums/accuracy",
            seeds=seeds,
        ),
    ]


if __name__ == "__main__":
    pf.launch(runs)
