# A setting takes a node or a path where its type has the converted form.
# mypy: disable-error-code="arg-type"
import os
from typing import Literal

import pinfold as pf

SAMPLE = "../../shared/data/contacts-v1-a75b3577"
TRAIN, VALIDATION = f"{SAMPLE}/train.jsonl.gz", f"{SAMPLE}/validation.jsonl.gz"
NO_RUN = pf.missing("The full scale scores a stored run of exp108 or exp75. Pass --run PATH.")


def runs(
    scale: pf.Scale,
    run: str | None = None,
    chains: int | None = None,
    rollouts: int | None = None,
    weigh: Literal["equally", "probability"] = "equally",
) -> list[pf.Node]:
    """Does a trained model predict a protein's contacts, better than chance and than a relative?

    --run scores a stored run of exp108 or exp75, by its folder, in place of a model trained here.
    --chains takes so many of the shortest validation chains, and --rollouts is for each of them.
    --weigh probability weighs each rollout's vote by the probability that the model gave it.
    """
    count, votes = {"smoke": (1, 4), "laptop": (8, 100), "full": (42, 100)}[scale]
    held_out = choose("held-out", VALIDATION, chains or count, rollouts or votes)
    tiny = pf.Run(
        name="tiny",
        model=pf.Transformer(
            layers=2, width=64, mlp_width=256, heads=2, kv_heads=1, vocab_size=2845
        ),
        optimizer=pf.AdamW(lr=5e-3, weight_decay=0.2),
        schedule=pf.Schedule(warmup=0.1, floor=0.1),
        data=pf.Data(
            train=pf.Source(path=TRAIN, column="document"),
            validation=pf.Source(path=VALIDATION, column="document"),
            tokenizer="tokenizer",
        ),
        train=pf.Training(epochs=1, batch_size=1, seq_len=2048, evaluations=3),
        execution=pf.Execution(gradient_checkpointing=False),
    )
    short = {"train.seq_len": 512, "train.evaluations": None}
    if scale == "smoke":
        tiny = tiny.override(short | {"train.steps": 8, "train.eval_rows": 4})
    stored = run and (run if "://" in run else os.path.abspath(os.path.expanduser(run)))
    asked = {"chains": held_out / "chains.jsonl"}
    scores = {
        "model": predict("model", stored or (NO_RUN if scale == "full" else tiny), held_out, weigh),
        "nearest": pf.Artifact(
            name="nearest", function="baselines:nearest", inputs=asked | {"known": TRAIN}
        ),
        "random": pf.Artifact(name="random", function="baselines:at_random", inputs=asked),
    }
    if not stored and scale != "full":
        # It is asked the very prompts that it was trained on, so it must find their contacts.
        size, draws, steps = (1, 2, 80) if scale == "smoke" else (3, 4, 500)
        few = choose("few", TRAIN, size, draws)
        data = {"data.train": few / "documents.jsonl", "data.validation": None}
        by_heart = tiny.override(data | {"name": "by-heart", "train.steps": steps, **short})
        scores["memorized"] = predict("memorized", by_heart, few, weigh)
    return [pf.Artifact(name="verdict", function="verdict:compare", inputs=scores)]


def choose(name: str, documents: str, count: int, rollouts: int) -> pf.Artifact:
    inputs, options = {"documents": documents}, {"count": count, "rollouts": rollouts}
    return pf.Artifact(name=name, function="prompts:choose", inputs=inputs, options=options)


def predict(name: str, model: pf.Run | str, chains: pf.Artifact, weigh: str) -> pf.Artifact:
    rollouts = pf.Sample(
        name=f"{name}-rollouts",
        model=model,
        source=chains / "prompts.jsonl",
        temperature=1,
        top_p=0.95,
        stop=["<end>"],
        log_probs=True,
        part_bytes=2**20,
    )
    inputs = {"chains": chains / "chains.jsonl", "rollouts": rollouts / "prompts.jsonl"}
    options = {"by_probability": weigh == "probability"}
    return pf.Artifact(name=name, function="votes:score", inputs=inputs, options=options)


if __name__ == "__main__":
    pf.launch(runs)
