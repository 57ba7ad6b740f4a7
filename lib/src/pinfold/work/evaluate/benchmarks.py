"""Scoring a benchmark: lm-evaluation-harness asks and counts, and our runtime answers."""

import collections
import math
import numbers
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import lm_eval
import numpy as np
import pyarrow.parquet
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from pinfold.data.inputs import Input, require_digest
from pinfold.data.prompts import Prompt
from pinfold.data.questions import Option
from pinfold.engines.drafts import before_stop
from pinfold.engines.runtime import Loaded
from pinfold.spec.errors import InputError
from pinfold.spec.evaluation import BENCHMARK_FILE
from pinfold.spec.sampling import Sampling
from pinfold.store.documents import Document, read_document
from pinfold.store.location import Location
from pinfold.work.evaluate.harness import OWN_TASKS, builtin_tasks, loading_data_by
from pinfold.work.evaluate.sheet import Sheet

_RESAMPLES = 1000
"""For the error of a metric that is no mean."""


def score_benchmark(
    loaded: Loaded, path: str, expected: str, rows: int | None, sheet: Sheet, scratch: Path
) -> None:
    folder = Input(path).copy_to(scratch / "benchmark", as_links=False)
    require_digest("benchmark", path, folder, expected)
    benchmark = read_document(Location.parse(folder) / BENCHMARK_FILE) or {}
    folders = [*(builtin_tasks() / name for name in benchmark["folders"]), folder / OWN_TASKS]
    with loading_data_by(_from_its_copy, folder):
        found = lm_eval.simple_evaluate(
            _Model(loaded, sheet),
            tasks=[benchmark["task"]],
            task_manager=TaskManager(include_path=folders, include_defaults=False),
            num_fewshot=benchmark["shots"],
            apply_chat_template=benchmark["chat"],
            limit=rows,
            bootstrap_iters=_RESAMPLES,
            torch_random_seed=None,
        )
    _fill(sheet, found, benchmark["task"])


def _from_its_copy(path: str, name: object, options: object, kept: Path) -> Any:
    if not kept.exists():
        raise InputError(f"The task asks for {path} only as it is scored, so that is in no id.")
    splits = {
        file.name.removeprefix("split-"): datasets.Dataset(pyarrow.parquet.read_table(file))
        for file in sorted(kept.iterdir())
    }
    return splits.get("") or datasets.DatasetDict(splits)


def _fill(sheet: Sheet, found: Document, top: str) -> None:
    """A metric of a group's task, or of a filter, has that name before its own."""

    def name_of(task: str, filter: str, metric: str) -> str:
        parts = [*[task] * (task != top), *[filter] * (filter != "none"), metric]
        return "/".join(re.sub(r"\W+", "_", part) for part in parts)

    columns = collections.defaultdict(list)
    for task, samples in found["samples"].items():
        rows: dict[int, Document] = {}
        for one in samples:
            row = rows.setdefault(one["doc_id"], {"scores": {}, "responses": {}})
            row["responses"][one["filter"]] = one["filtered_resps"]
            for metric in (m for m in one["metrics"] if isinstance(one[m], numbers.Real)):
                names = {name_of(scope, one["filter"], metric) for scope in (task, top)}
                row["scores"] |= dict.fromkeys(sorted(names), float(one[metric]))
        for number, row in rows.items():
            sheet.add(f"{task}:{number + 1}", row["scores"], responses=row["responses"])
            for name, value in row["scores"].items():
                columns[name].append(value)
    for task, metric, filter, value, stderr in _results(found):
        own = columns[name := name_of(task, filter, metric)]
        sheet.metrics[name] = {
            "value": value if math.isfinite(value) else None,
            "stderr": float(stderr) if isinstance(stderr, numbers.Real) else None,
            "count": len(own) or found["results"][task]["sample_len"],
            "is_mean": bool(own) and math.isclose(statistics.fmean(own), value, abs_tol=1e-9),
            "is_part": task != top and top in found.get("groups", ()),
        }


def _results(found: Document) -> Iterator[tuple[str, str, str, float, Any]]:
    for task, results in found["results"].items():
        for key, value in results.items():
            metric, _, filter = key.partition(",")
            if filter and not metric.endswith("_stderr") and isinstance(value, numbers.Real):
                yield task, metric, filter, float(value), results.get(f"{metric}_stderr,{filter}")


class _Model(TemplateLM):
    """It cuts long inputs as the harness's own model for transformers does."""

    def __init__(self, loaded: Loaded, sheet: Sheet) -> None:
        super().__init__()
        self._loaded, self._model, self._notes = loaded, loaded.model, sheet.notes

    @property
    def eot_token_id(self) -> int:
        return self._model.tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        return self._model.opening_id

    @property
    def tokenizer_name(self) -> str:
        return self._model.tokenizer.sha256

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        backend = self._model.tokenizer.backend
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(backend.id_to_token(self.prefix_token_id))
        return list(backend.encode(string, add_special_tokens=add_special_tokens).ids)

    def apply_chat_template(self, turns: list[Any], add_generation_prompt: bool = True) -> str:
        """Without a generation prompt, the last turn is the start of the reply."""
        opening = "" if add_generation_prompt else turns[-1]["content"]
        asked = turns if add_generation_prompt else turns[:-1]
        return str(self._model.render(Prompt(asked), as_chat=True) + opening)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        options, most = [], self._model.seq_len + 1  # The last token is no input.
        for _texts, context, continuation in requests:
            if not 0 < len(continuation) < most:
                raise InputError(f"A choice has {len(continuation):,} tokens. Check the task.")
            if len(context) + len(continuation) > most:
                self._notes["a request loses its start, to fit in seq_len"] += 1
            ids = np.array([*context, *continuation][-most:], np.int32)
            options.append(Option(ids, np.arange(len(ids)) >= len(ids) - len(continuation)))
        return [(one.log_prob, one.is_greedy) for one in self._loaded.runtime.score(options)]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        def windows(text: str) -> list[Any]:
            ids, length = self.tok_encode(text), self._model.seq_len
            found = get_rolling_token_windows(ids, self.prefix_token_id, length, context_len=1)
            return [(None, *make_disjoint_window(one)) for one in found]

        texts = [windows(request.args[0]) for request in requests]
        scores = iter(self._loglikelihood_tokens([one for text in texts for one in text]))
        return [sum(next(scores)[0] for _ in text) for text in texts]

    def generate_until(self, requests: list[Any]) -> list[str]:
        groups = collections.defaultdict(list)
        for number, request in enumerate(requests):
            groups[_sampling(request.args[1])].append(number)
        texts: dict[int, str] = {}
        for sampling, members in groups.items():
            room = self._model.seq_len - sampling.max_tokens
            if room < 1:
                raise InputError(f"The task writes {sampling.max_tokens:,} tokens. Raise seq_len.")
            contexts = [self.tok_encode(requests[number].args[0]) for number in members]
            self._notes.update("a prompt loses its start" for ids in contexts if len(ids) > room)
            prompts = (Prompt("", tokens=ids[-room:] or [self.prefix_token_id]) for ids in contexts)
            written = self._loaded.sample(prompts, sampling)
            for number, (_, (one,)) in zip(members, written, strict=True):
                # The harness leaves special tokens out.
                texts[number] = before_stop(
                    self._model.tokenizer.backend.decode(one.tokens), sampling
                )
        return [texts[number] for number in range(len(requests))]


def _sampling(given: dict[str, Any]) -> Sampling:
    asked = dict(normalize_gen_kwargs(given))
    temperature = asked.pop("temperature", 1.0) * asked.pop("do_sample")
    top_p = asked.pop("top_p", 1.0)
    stop, most = tuple(filter(None, asked.pop("until"))), asked.pop("max_gen_toks")
    if asked:
        raise InputError(f"The task generates with {', '.join(asked)}, which pinfold lacks.")
    drawing = {"temperature": temperature, "top_p": top_p} if temperature else {}
    return Sampling(max_tokens=most, stop=stop, **drawing)
