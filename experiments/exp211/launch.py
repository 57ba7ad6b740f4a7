import pinfold as pf


def runs(scale: pf.Scale) -> list[pf.Node]:
    """Does a small transformer predict a protein's next residue better than naive Bayes?"""
    layers, width, steps = {"smoke": (2, 32, 8), "laptop": (2, 64, 70), "full": (4, 128, 70)}[scale]
    chains = pf.published("exp210/chains")
    train, validation = (pf.Source(path=chains / side) for side in ("train", "validation"))
    tokenizer = pf.Artifact(name="tokenizer", function="letters:write_tokenizer")
    model = pf.Run(
        name="transformer",
        model=pf.Transformer(
            layers=layers, width=width, mlp_width=4 * width, heads=width // 16, vocab_size=32
        ),
        optimizer=pf.AdamW(lr=3e-3),
        schedule=pf.Schedule(warmup=0.1, floor=0.1),
        data=pf.Data(train=train, validation=validation, tokenizer=tokenizer.as_path()),
        train=pf.Training(steps=steps, batch_size=4, seq_len=512, evaluations=4),
    )
    scores = pf.Evaluate(name="scores", model=model.as_path(), texts={"chains": validation})
    baseline = pf.Artifact(
        name="baseline",
        function="bayes:fit_and_score",
        inputs={"train": train.path, "validation": validation.path},
        environment="legacy",
    )
    inputs: dict[str, str] = {
        "model": scores / "rows/texts/chains.jsonl",
        "baseline": baseline / "chains.jsonl",
    }
    return [pf.Artifact(name="margin", function="margin:compare", inputs=inputs)]


if __name__ == "__main__":
    pf.launch(runs)
