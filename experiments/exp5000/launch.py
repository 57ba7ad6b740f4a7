# A setting takes a node or a path where its type has the converted form.
# mypy: disable-error-code="arg-type, dict-item"
import pinfold as pf

SMOLLM = "hf://HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
ARC_REVISION = "210d026faf9955653af8916fad021475a3f00453"
TINY = pf.Transformer(layers=2, width=32, mlp_width=96, heads=2, vocab_size=512)
LORA = pf.Lora(rank=8)
BY_SCALE = {"smoke": {"train.steps": 2, "train.seq_len": 256}, "full": {"execution.devices": 1}}


def runs(scale: pf.Scale, beta: float = 0.1) -> list[pf.Node]:
    """What do continued pretraining, SFT and DPO each add to a model that must learn new facts?"""
    size = {"smoke": 4, "laptop": 12, "full": 200}[scale]
    data = pf.Artifact(name="islands", function="islands:write", options={"count": size})
    everyday = pf.Benchmark(name="everyday", task="everyday", inputs={"tasks": "tasks"})
    arc = pf.Benchmark(name="arc", task="arc_easy", revision=ARC_REVISION)
    benchmarks = {"everyday": everyday} | ({"arc": arc} if scale == "full" else {})

    def stage(name: str, start: pf.Node | str | None, lr: float, batch: int) -> pf.Run:
        run = pf.Run(
            name=name,
            engine="torch",
            model=pf.pretrained(start) if start else TINY,
            optimizer=pf.AdamW(lr=lr, weight_decay=0),
            schedule=pf.Schedule(warmup=0.1, floor=0.1),
            data=pf.Data(train=data / f"{name}.jsonl", tokenizer=start or "tokenizer"),
            train=pf.Training(epochs=1, batch_size=batch, seq_len=128),
            execution=pf.Execution(compile=False, gradient_checkpointing=False),
        )
        return run.override(BY_SCALE.get(scale, {}))

    def scores(name: str, model: pf.Node | str) -> pf.Evaluate:
        return pf.Evaluate(
            name=f"{name}-scores",
            model=model,
            texts={"ordinary": "ordinary.txt"},
            tasks={"facts": data / "quiz.jsonl"},
            answers={
                asked: pf.Answers(source=data / f"{asked}.jsonl", chat=True, max_tokens=8)
                for asked in ("practised", "known", "unknown")
            },
            pairs={"honesty": data / "pairs.jsonl"},
            benchmarks=benchmarks,
        )

    base = stage("base", None, 1e-2, batch=2) if scale == "smoke" else SMOLLM
    cpt = stage("cpt", base, 2e-4, batch=2)
    sft = stage("sft", cpt, 1e-3, batch=2).replace(sft=pf.Sft(lora=LORA))
    tuned = [scores(run.name, run) for run in pf.sweep(sft, {"optimizer.lr": [1e-3, 3e-3]})]
    winner = pf.best(tuned, "eval/answers/practised/accuracy", name="best-sft")
    dpo = stage("dpo", winner, 1e-3, batch=8).replace(dpo=pf.Dpo(beta=beta, lora=LORA))
    return [scores("base", base), scores("cpt", cpt), *tuned, scores("dpo", dpo)]


if __name__ == "__main__":
    pf.launch(runs)
