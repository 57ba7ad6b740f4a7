"""One side of `inference.py`, in the environment that has it: `SIDE WORK FOLDER MODEL`.

It prints what it found, the seconds that took once the weights were loaded, and its peak memory.
Compiling counts.
"""

import io
import json
import os
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pinfold as pf
from pinfold.data.sets.prompts import Prompt
from pinfold.engines import processor
from pinfold.engines.registry import runtime_named
from pinfold.inference.model import Model
from pinfold.inference.runtime import Loaded
from pinfold.nodes.evaluate.rows import read_set
from pinfold.nodes.evaluate.work.likelihoods import score_tasks
from pinfold.nodes.evaluate.work.sheet import Sheet
from pinfold.spec.sampling import Sampling

Work = Callable[[], list[Any]]


def our_choices(loaded: Loaded, order: dict[str, Any]) -> Work:
    task = pf.Choices(source=pf.Source(path="quiz.jsonl"), shots=order["shots"])
    node = pf.Evaluate(name="quiz", model=loaded.model.path, tasks={"quiz": task})

    def work() -> list[Any]:
        score_tasks(loaded, read_set(node, "tasks.quiz"), task, Sheet(file := io.BytesIO()))
        return [json.loads(line)["log_probs"] for line in file.getvalue().splitlines()]

    return work


def their_choices(folder: str, order: dict[str, Any]) -> Work:
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model = HFLM(folder, device="cpu", dtype="float32", batch_size=order["batch"])
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "quiz.jsonl"}, "cache_dir": "cache"},
        "test_split": "test",
        "fewshot_config": {"sampler": "first_n", "split": "test"},
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    options = {"num_fewshot": order["shots"], "task_manager": TaskManager(include_defaults=False)}

    def work() -> list[Any]:
        rows = lm_eval.simple_evaluate(model, tasks=[task], **options)["samples"]["quiz"]
        return [[one[0] for one in row["filtered_resps"]] for row in rows]

    return work


def our_samples(loaded: Loaded, order: dict[str, Any]) -> Work:
    prompts, sampling = list(map(Prompt, order["prompts"])), Sampling(**order["sampling"])
    return lambda: [one.text for _, own in loaded.sample(prompts, sampling) for one in own]


def their_samples(folder: str, order: dict[str, Any]) -> Work:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    options = dict(order["sampling"])
    options["max_new_tokens"] = options.pop("max_tokens")
    options["num_return_sequences"] = options.pop("count", 1)
    options |= {"do_sample": True, "top_k": 0} if "temperature" in options else {}

    def work() -> list[Any]:
        given = tokenizer(order["prompts"], return_tensors="pt", padding=True)
        written = model.generate(**given, **options)[:, given["input_ids"].shape[1] :]
        return list(tokenizer.batch_decode(written, skip_special_tokens=True))

    return work


def main(side: str, kind: str, folder: str, model: str) -> None:
    os.chdir(folder)
    order = json.loads(Path("order.json").read_text())
    processor.keep_freed_memory()
    if side == "theirs":
        work = {"choices": their_choices, "samples": their_samples}[kind](order["snapshot"], order)
    else:
        loaded = Loaded(Model(model), runtime_named(side))
        loaded.runtime, loaded.model.tokenizer  # noqa: B018  (each loads)
        work = {"choices": our_choices, "samples": our_samples}[kind](loaded, order)
    started = time.perf_counter()
    found = work()
    seconds, usage = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF)
    print(json.dumps({"seconds": seconds, "peak": usage.ru_maxrss, "found": found}))


if __name__ == "__main__":
    main(*sys.argv[1:])
