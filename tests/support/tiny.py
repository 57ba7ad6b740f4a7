"""A run that trains in a moment: a made-up language in which each word follows from the last."""

import json
import random
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers

import pinfold as pf

WORDS = [f"w{number}" for number in range(29)]


def sentences(count, seed, shortest=3, longest=20):
    draws = random.Random(seed)
    made = []
    for _ in range(count):
        at = draws.randrange(len(WORDS))
        path = [at := (at + draws.choice([1, 2])) % len(WORDS) for _ in range(longest)]
        made.append(" ".join(WORDS[i] for i in path[: draws.randint(shortest, longest)]))
    return made


def write_jsonl(file, texts, column="text"):
    Path(file).write_text("".join(json.dumps({column: text}) + "\n" for text in texts))
    return str(file)


def write_tokenizer(folder, words=WORDS, **config):
    vocabulary = {word: n for n, word in enumerate(["<pad>", "<eos>", "<unk>", *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": "<eos>", "pad_token": "<pad>", **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)


def write_data(folder):
    """Training packs into 11 rows or so: a dozen steps of four cross several epochs."""
    folder.mkdir(parents=True, exist_ok=True)
    write_jsonl(folder / "train.jsonl", sentences(26, seed=0))
    write_jsonl(folder / "validation.jsonl", sentences(9, seed=1, shortest=12))
    write_tokenizer(folder / "tokenizer")


def tiny_run(folder="."):
    return pf.Run(
        name="tiny",
        model=pf.Transformer(
            layers=2,
            width=16,
            mlp_width=40,
            heads=4,
            kv_heads=2,
            head_size=8,
            vocab_size=32,
            rope_theta=500_000,
            rope_scaling=pf.RopeScaling(original_length=16),
        ),
        optimizer=pf.AdamW(lr=1e-2),
        schedule=pf.Schedule(warmup=0.2, floor=0.1),
        data=pf.Data(
            train=pf.Source(path=f"{folder}/train.jsonl"),
            validation=pf.Source(path=f"{folder}/validation.jsonl"),
            tokenizer=f"{folder}/tokenizer",
        ),
        train=pf.Training(steps=12, batch_size=4, seq_len=32, eval_every=4),
        checkpoints=pf.Checkpoints(every=3, keep=2),
    )


def torch_run(folder="."):
    """The same, on exp46's decoder with nothing quantized."""
    task = pf.Torch(task="recipe:Recipe", options={"precise_blocks": 1})
    changes = {"torch": task, "model.rope_scaling": None, "execution.compile": False}
    return tiny_run(folder).override(changes)


def token_file(packing):
    return (packing.corpus.shelf / packing.corpus.spans[0].shard / "tokens").local


def prepared(run, cache=None):
    """A run's data, as a worker gets it."""
    from pinfold.data.sources.files import content_digest
    from pinfold.data.tokens.tokenizer import tokenizer_digest
    from pinfold.models.pretrained import pretrained_in
    from pinfold.objectives.base import objective_of

    digests = {split: content_digest(source) for split, source in run.data.sources.items()}
    digests |= {name: one.digest() for name, one in pretrained_in(run).items()}
    return objective_of(run, cache).prepare(
        digests | {"tokenizer": tokenizer_digest(run.data.tokenizer)}
    )


def write_model(run, folder, seed=5):
    """Export a run's first weights with Levanter, and return the folder."""
    from pinfold.data.tokens import tokenizer
    from pinfold.engines.engine import open_engine
    from pinfold.models.export.writer import write_export

    folder.mkdir()
    with open_engine(run := run.override({"train.seed": seed})) as engine:
        engine.initialize()
        vocabulary = tokenizer.Tokenizer.load(run.data.tokenizer)
        write_export(folder, run, vocabulary, engine.hugging_face_weights())
    return str(folder)
