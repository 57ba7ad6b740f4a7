"""The launcher's verbs, and the options that belong to only some of them."""

from typing import Any, Literal, NamedTuple, get_args

from pinfold.preflight.probes import Axis
from pinfold.spec.field_types import Count, Fraction, Index, NonNegative, Seed


class Verb(NamedTuple):
    summary: str
    examples: list[str]


class VerbOption(NamedTuple):
    verbs: str
    annotation: Any
    metavar: str
    help: str


VERBS = {
    "run": Verb(
        "build and train what is not finished, then export it (the default)",
        [
            "--scale smoke",
            "--only '*lr1e-3' --set train.steps=500 --set train.seed=1",
            "--scale full --cluster slurm --nodes 2 --detach",
        ],
    ),
    "prepare": Verb(
        "build what the runs need, tokens included, and train nothing",
        ["--scale full --cluster slurm"],
    ),
    "inspect": Verb(
        "show what a model will see: its rows with the scored tokens marked, and what was dropped",
        ["--only '*lr1e-3' --rows 5"],
    ),
    "plan": Verb(
        "show what would be made and why, its cost, and what would keep it from working",
        ["--scale full --cluster coreweave", "--scale full --cluster slurm --show"],
    ),
    "status": Verb("show where each node stands", ["--scale full --cluster coreweave"]),
    "logs": Verb(
        "print each node's latest log",
        ["--only '*lr1e-3' --follow", "--cluster slurm --job"],
    ),
    "stop": Verb("checkpoint and stop the runs, from any shell", ["--only '*lr2e-3'"]),
    "metrics": Verb("print every evaluation of the runs, as a table or as CSV", ["--csv"]),
    "evaluate": Verb(
        "score finished runs, or any other model, and compare them; it never trains",
        [
            "--text news=news.txt --task quiz=quiz.jsonl --shots 5",
            "--model runs/ID --model models/mine --answers sums=sums.jsonl --pattern '[0-9]+'",
            "--all-steps --benchmark tasks/quiz.yaml",
        ],
    ),
    "sample": Verb(
        "print what finished runs, or any other model, write",
        [
            "--prompt 'Once upon' --max-tokens 40 --temperature 0.8 --top-p 0.95 --seed 1",
            "--only dpo --message 'What is a tide?'",
        ],
    ),
    "report": Verb(
        "write a page on the runs that opens offline; or their table, or their curves",
        ["--output sweep.html", "--output losses.png"],
    ),
    "benchmark": Verb(
        "time a few steps of each run, with no checkpoint or evaluation",
        ["--only '*lr1e-3' --steps 50"],
    ),
    "tune": Verb(
        "time ways to carry out one run, and print the flags of the fastest",
        [
            "--scale full --cluster coreweave",
            "--over attention,microbatch",
            "--over xla --xla-flags=--xla_gpu_autotune_level=2",
        ],
    ),
    "export": Verb(
        "export a kept checkpoint in Hugging Face format",
        ["--only '*lr1e-3' --verify", "--step 100"],
    ),
    "reproduce": Verb(
        "make stored nodes again from their records, and compare",
        ["--only '*lr1e-3' --steps 20"],
    ),
}

_ON_MODELS, _TEXTS = "evaluate sample", tuple[str, ...]
# fmt: off
VERB_OPTIONS = {name: VerbOption(*fields) for name, fields in {
    "from_step": ("run", Index, "N", "go back to this kept checkpoint and train on from it"),
    "stop_at": ("run", Count, "N", "stop after this step, keeping the whole run's schedule"),
    "reuse": ("run", bool, "", "take finished runs of other code, if settings and data agree"),
    "force": ("run prepare benchmark", bool, "", "overrule an estimate, limit or silent scheduler"),
    "detach": ("run prepare", bool, "", "return at once, and leave the runs going"),
    "after": ("run", tuple[str, ...], "WHAT", "first wait for a run's id or path, job:ID, pid:ID"),
    "show": ("plan", bool, "", "print exactly what would be submitted"),
    "exact": ("plan", bool, "", "compile the step, and give XLA's own count of its memory"),
    "plot": ("plan evaluate", str, "FILE", "draw the schedules, or the scores: .png, .svg or .pdf"),
    "output": ("report", str, "FILE", ".html, .csv, .md, .png, .svg or .pdf; default: report.html"),
    "rows": ("inspect evaluate", Count, "N", "the first N of each set; `inspect` shows 2"),
    "csv": ("metrics", bool, "", "print CSV"),
    "rank": ("logs", Index, "N", "another host's log"),
    "job": ("logs", bool, "", "the scheduler's output instead: the install, and early failures"),
    "attempt": ("logs", Count, "N", "an earlier attempt's log"),
    "follow": ("logs", bool, "", "keep printing while the run lasts"),
    "step": ("export evaluate sample", Index, "N", "the checkpoint; default: the latest"),
    "steps": ("reproduce benchmark tune", Count, "N", "only the first N steps; timing takes 20"),
    "chain": ("reproduce", bool, "", "first make again all that they came from, and read that"),
    "over": ("tune", tuple[Axis, ...], "AXES", f"of {', '.join(get_args(Axis))}; default: all"),
    "xla_flags": ("tune", tuple[str, ...], "FLAGS", "try these instead of the usual; repeatable"),
    "verify": ("export", bool, "", "also load it with torch, in transformers 4 and 5"),
    "metric": ("status evaluate", str, "NAME", "rank by this, of training or of an evaluation"),
    "best": ("status evaluate", Literal["highest", "lowest"], "WHICH", "highest or lowest"),
    "model": (_ON_MODELS, _TEXTS, "MODEL", "a run's id or path, a folder, or hf://OWNER/X@COMMIT"),
    "all_steps": (_ON_MODELS, bool, "", "each run at every checkpoint that it has kept"),
    "text": ("evaluate", _TEXTS, "NAME=PATH", "documents: loss, and bits a byte; repeatable"),
    "task": ("evaluate", _TEXTS, "NAME=PATH", "multiple-choice questions"),
    "pairs": ("evaluate", _TEXTS, "NAME=PATH", "preference pairs"),
    "answers": ("evaluate", _TEXTS, "NAME=PATH", "prompts, each with the answer to write"),
    "benchmark": ("evaluate", _TEXTS, "TASK", "of lm-evaluation-harness: TASK@COMMIT or FILE.yaml"),
    "shots": ("evaluate", Index, "N", "solved examples before a task's or a benchmark's question"),
    "pattern": ("evaluate", str, "REGEX", "takes the answer out of what is written"),
    "baseline": ("evaluate", str, "NAME", "compare with this; default: its start, or the first"),
    "seq_len": (_ON_MODELS, Count, "N", "the context; default: the model's, up to 8,192"),
    "column": (_ON_MODELS, str, "NAME", "that holds a document or a prompt"),
    "ignore": (_ON_MODELS, str, "FIELDS", "of the rows, to leave out"),
    "columns": (_ON_MODELS, str, "NAMES", "of a CSV or TSV that has no header"),
    "fields": (_ON_MODELS, _TEXTS, "FIELD=NAME", "a file's own name for a field; repeatable"),
    "count_from": ("evaluate", Index, "0|1", "the answer that means a task's first choice"),
    "as_text": ("evaluate", bool, "", "compare answers as text, and not as numbers"),
    "prompt": ("sample", _TEXTS, "TEXT", "to go on from; repeatable"),
    "message": ("sample", _TEXTS, "TEXT", "a user's turn, through the chat template; repeatable"),
    "system": ("sample", str, "TEXT", "the system prompt of each --message"),
    "prompts": ("sample", str, "PATH", "a file of prompts or chats"),
    "chat": (_ON_MODELS, bool, "", "give plain prompts to the chat template, as a user's turn"),
    "max_tokens": (_ON_MODELS, Count, "N", "the most to write; default: 128"),
    "temperature": (_ON_MODELS, NonNegative, "T", "default: 0, the likeliest token"),
    "top_p": (_ON_MODELS, Fraction, "P", "draw from the likeliest tokens, up to this probability"),
    "stop": (_ON_MODELS, _TEXTS, "TEXT", "a token or other text to stop at; repeatable"),
    "seed": (_ON_MODELS, Seed, "N", "of the draws; default: 0"),
    "count": (_ON_MODELS, Count, "N", "samples for each prompt"),
    "log_probs": (_ON_MODELS, bool, "", "keep each token's log-probability"),
    "top_log_probs": (_ON_MODELS, Count, "K", "keep the K likeliest tokens of each step"),
    "regex": (_ON_MODELS, str, "REGEX", "that the whole text must match"),
    "json_schema": (_ON_MODELS, str, "JSON", "that the text must follow"),
    "note": ("run prepare", str, "TEXT", "why you launch this, for `pinfold history`"),
}.items()}
# fmt: on
