"""Scoring a trained model on sets of rows, and the benchmarks of lm-evaluation-harness."""

import functools
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pinfold.engines.registry import (
    LLAMA_CPP_PROGRAM,
    SERVERS,
    VLLM_ENVIRONMENT,
    check_runtime,
    runtime_named,
)
from pinfold.nodes.function.spec import Artifact
from pinfold.spec.base import Spec
from pinfold.spec.components import check_component, check_options
from pinfold.spec.declarations import Declarations, check_parameters
from pinfold.spec.errors import InputError, brief
from pinfold.spec.field_types import Count, Fraction, Index, Use
from pinfold.spec.model import Transformer
from pinfold.spec.paths import check_path
from pinfold.spec.sampling import Sampling
from pinfold.spec.signature import Call
from pinfold.spec.sources import Source, check_plain_source

SET_KINDS = ("texts", "pairs", "tasks", "answers", "samples", "benchmarks")
"""The settings of an evaluation that hold its sets."""
BENCHMARK_SCORER = "pinfold.nodes.evaluate.work.benchmarks:score_benchmark"
BENCHMARK_READER = "pinfold.nodes.evaluate.work.benchmark_needs:find_needs"
CHECKPOINT_EXPORTER = "pinfold.nodes.evaluate.work.checkpoints:export_for_scoring"
BENCHMARK_FILE = "benchmark.json"
COMMIT = re.compile("[0-9a-f]{40}")


class Inference(Spec):
    """What runs a model, in which precision, and with what context and template."""

    engine: str | None = None
    """`levanter`, `torch`, `llama.cpp` or `vllm`. Default: Levanter, if it is locked and has the
    model's family, and else torch."""
    dtype: Annotated[Literal["float32", "bfloat16"] | None, Use.IN_ID_IF_SET] = None
    """The type of the weights and the key-value cache. Default: float32."""
    seq_len: Count | None = None
    """The context length in tokens. Default: the model's positions, up to 8,192."""
    chat_template: str | None = None
    """A chat template as Jinja text, in place of the model's own."""

    def _check(self) -> None:
        check_runtime(self.engine)
        if self.dtype == "float32":  # So that naming the default changes no id.
            object.__setattr__(self, "dtype", None)

    def uses_server(self, server: str) -> bool:
        return runtime_named(self.engine or "") == SERVERS[server]


class ModelNode(Inference, Artifact):
    """A node that runs a trained model."""

    uses_a_model: ClassVar[bool] = True

    model: Annotated[str, Use.MODEL]
    """A run as a node, a path or an id; a Hugging Face folder; or `hf://OWNER/MODEL@COMMIT`."""
    step: Annotated[Index | None, Use.NOT_IN_ID] = None
    """The step of the run's kept checkpoint that is used. Default: the last step."""

    def _check(self) -> None:
        Inference._check(self)
        check_path(self.model, f"The model of {self.name}")
        for server in filter(self.uses_server, SERVERS):
            for sampling in self.samplings:
                check_server_takes(server, sampling)

    @property
    def checkpoint_read(self) -> tuple[str, int] | None:
        return None if self.step is None else ("model", self.step)

    @property
    def arguments(self) -> dict[str, object]:
        return {"settings": self}

    @property
    def samplings(self) -> list[Sampling]:
        """The settings of all that the model writes in this node."""
        return []

    @property
    def second_environment(self) -> str | None:
        return VLLM_ENVIRONMENT if self.uses_server("vllm") else None

    def what_decides_logits(self, inputs: Mapping[str, str]) -> list[object]:
        """Return the settings and digests, apart from code, on which the model's results rest."""
        digests = ("model", "drift", "environment", f"tools.{LLAMA_CPP_PROGRAM}")
        return [self.engine, self.dtype, self.seq_len, *map(inputs.get, digests)]

    @functools.cached_property
    def declarations(self) -> dict[str, Declarations]:
        server = (
            {"": Declarations(tools=(LLAMA_CPP_PROGRAM,))} if self.uses_server("llama.cpp") else {}
        )
        return super().declarations | server


def check_server_takes(server: str, sampling: Sampling) -> None:
    """Refuse the settings that a server would not follow."""
    if server == "llama.cpp" and sampling.is_constrained:
        raise InputError("The engine llama.cpp takes no regex or json_schema. Choose another.")
    if server == "vllm" and 0 < sampling.temperature < 0.01:
        raise InputError("vLLM raises a temperature below 0.01 to that. Set 0, or 0.01 or more.")


def check_llama_cpp_takes(shape: Transformer, seq_len: int) -> None:
    """Refuse a model that pinfold cannot write in llama.cpp's format."""
    family, queries = shape.architecture, shape.effective_head_size * shape.heads
    obstacles = {
        "its family": not shape.is_native or family == "olmo3",
        "its sliding window": (shape.sliding_window or seq_len) < seq_len,
        "its rope_scaling": shape.rope_scaling and family in ("qwen2", "qwen3"),
        "its head size": family == "qwen2" and queries != shape.width,
    }
    if obstacle := next(filter(obstacles.get, obstacles), None):
        raise InputError(
            f"The engine llama.cpp cannot run this {family}, because of {obstacle}. Choose another "
            "engine."
        )


class Choices(Spec):
    """Multiple-choice questions."""

    shorthand = "source"

    source: Source
    shots: Index = 0
    """The number of solved examples before each question: the first ones that differ from it."""
    examples: Source | None = None
    """The source of the solved examples. Default: `source`."""

    def _check(self) -> None:
        if self.examples and not self.shots:
            raise InputError(f"The examples of {self.source.path} would be ignored. Set shots.")


class Answers(Sampling, Declarations):
    """Prompts whose generated answers are scored, by default against each row's answer."""

    shorthand = "source"

    source: Source
    pattern: str | None = None
    """A regular expression whose first match, or that match's first group, is the answer."""
    as_text: bool = False
    """Compare answers character by character, so that `0110` is not `110`, and look for no mark."""
    function: str | None = None
    """`MODULE:NAME` of `function(text, row, **inputs, **options)`, which returns numbers."""
    options: dict | None = None  # type: ignore[type-arg]

    def _check(self) -> None:
        super()._check()
        if self.function is not None:
            check_component(self.function, "The function of a set of answers", "judge:is_right")
            check_options(self.options or {}, self.function)
            check_parameters(self.function, self.inputs or {}, self.options or {})
            self.check_declarations(self.function)
        if self.function and self.pattern is not None:
            raise InputError("Answers are scored by a pattern or by a function. Keep one.")
        if self.function and self.as_text:
            raise InputError("as_text would be ignored, since a function scores these answers.")
        if (self.options or self.declares_anything) and not self.function:
            raise InputError(
                "The options of a set of answers go with its function, as do its inputs, env, "
                "tools and network. Name one."
            )
        try:
            re.compile(self.pattern or "")
        except (re.error, RecursionError, OverflowError) as error:
            raise InputError(f"{brief(self.pattern)} is no regular expression: {error}.") from None

    @property
    def pass_ks(self) -> list[int]:
        """The k of each pass@k: the powers of two from 2 up, and `count` itself."""
        powers = (2**exponent for exponent in range(1, self.count.bit_length()))
        return sorted({*powers, self.count} - {1})

    @property
    def metrics_over_samples(self) -> list[str]:
        return [*(f"pass_at_{k}" for k in self.pass_ks), "majority_accuracy"]

    @property
    def call(self) -> Call:
        """How the harness will call the function that scores the answers."""
        return Call.of_section(self, "a set of answers", "text", "row")


class Samples(Sampling):
    """Prompts whose replies are only kept, for people to read."""

    shorthand = "source"

    source: Source | None = None
    prompts: tuple[object, ...] = ()
    """Prompts in place of a source. Each is text, or a list of a chat's turns."""

    def _check(self) -> None:
        super()._check()
        if bool(self.source) == bool(self.prompts):
            raise InputError("Samples takes either a source or a list of prompts.")
        check_options({"prompts": self.prompts}, "Samples")


class Benchmark(Artifact):
    """A task of lm-evaluation-harness with its data, fetched once. Evaluations read only this."""

    kind: ClassVar[str] = "pinfold.nodes.evaluate.plan.kinds:BenchmarkKind"

    function: str = "pinfold.nodes.evaluate.work.benchmark_data:fetch_benchmark"
    task: str
    """The name of a task or a group. `inputs={"tasks": FOLDER}` adds your own YAML files."""
    revision: str | None = None
    """The commit of its data set on the hub, unless its YAML file has one."""
    revisions: tuple[str, ...] | None = None
    """A group of tasks that reads several data sets pins each one as `OWNER/NAME@COMMIT`."""
    shots: Index | None = None
    """The number of solved examples before each question. Default: the task's own."""
    chat: bool = False
    """Whether the task's prompts go through the model's chat template."""

    def _check(self) -> None:
        super()._check()
        if self.revision is not None and not COMMIT.fullmatch(self.revision):
            raise InputError(
                f"The revision of {self.name} must be all 40 digits of a commit, not "
                f"{brief(self.revision)}: a branch or a tag can move."
            )
        for named in self.revisions or ():
            if not COMMIT.fullmatch(named.partition("@")[2]):
                raise InputError(
                    f"The revisions of {self.name} must each be OWNER/NAME@COMMIT, with all 40 "
                    f"digits, not {brief(named)}."
                )
        if self.revision and self.revisions:
            raise InputError(f"{self.name} has both revision and revisions. Keep one.")
        if not (self.revision or self.revisions or self.inputs):
            raise InputError(
                f"{self.name} needs the revision of its data set on the hub, so that its data "
                'cannot change. For a task of your own, give inputs={"tasks": FOLDER}.'
            )

    @property
    def arguments(self) -> dict[str, object]:
        return {"settings": self}

    def revision_of(self, data_set: str) -> str | None:
        commits = dict(named.split("@") for named in self.revisions or ())
        return self.revision or commits.get(data_set)


class BenchmarkNeeds(NamedTuple):
    """What a task of lm-evaluation-harness needs beside the harness."""

    data_sets: list[str]
    """The data sets that the task reads from the hub, for which its own files name no commit."""
    required: list[str]
    """The modules without which the task fails."""
    imported: list[str]
    """The modules that the task can import, whose packages are therefore in its id."""
    nltk_data: list[str]


class Evaluate(ModelNode):
    """A node that scores a model on named sets. It trains nothing, and scores each set once."""

    kind: ClassVar[str] = "pinfold.nodes.evaluate.plan.kinds:EvaluateKind"
    work: ClassVar[str] = "pinfold.nodes.evaluate.work.attempt:Evaluating"
    resumes: ClassVar[bool] = True

    function: str = "pinfold.nodes.evaluate.work.sets:evaluate"
    texts: dict[str, Source] | None = None
    pairs: dict[str, Source] | None = None
    tasks: dict[str, Choices] | None = None
    answers: dict[str, Answers] | None = None
    samples: dict[str, Samples] | None = None
    benchmarks: Annotated[dict[str, str] | None, Use.PATH] = None
    """The `Benchmark` nodes to score the model on, by name."""
    rows: Count | None = None
    """The number of rows to score from the start of each set. Default: all."""
    max_unknown: Fraction = 0.01
    """The largest share of a set of texts that the model's tokenizer may not know."""
    workers: Annotated[Count | None, Use.NOT_IN_ID] = None
    """The number of a cluster's jobs that share the rows, each with a copy of the model."""

    def _check(self) -> None:
        Artifact._check(self)
        super()._check()
        if not self.sets:
            raise InputError(f"{self.name} has nothing to score. Give it {', '.join(SET_KINDS)}.")
        if self.inputs or self.options:
            raise InputError(f"{self.name} takes no inputs or options. Give it sets, by name.")
        for setting, source in self.sources.items():
            check_plain_source(self.name, setting, source, is_a_set=True)
        groups = {split.partition("/")[0] for split in self.sets if "/" in split}
        if split := min(groups & set(self.sets), default=None):
            raise InputError(f"{self.name}: {split} is both a set and a group. Rename one.")

    @property
    def stands_for(self) -> tuple[str, ...]:
        return (self.model,)

    @property
    def samplings(self) -> list[Sampling]:
        return [settings for settings in self.sets.values() if isinstance(settings, Sampling)]

    @property
    def sets(self) -> dict[str, Any]:
        """Each set's settings by its split, which is the setting's path, as in `tasks.quiz`."""
        kinds = ((kind, getattr(self, kind) or {}) for kind in SET_KINDS)
        return {f"{kind}.{name}": value for kind, named in kinds for name, value in named.items()}

    @property
    def components(self) -> list[str]:
        return list(
            dict.fromkeys(name for split in self.sets for name in self.components_of(split))
        )

    def components_of(self, split: str) -> list[str]:
        """Return the components whose code decides one set's scores."""
        is_benchmark = split.startswith("benchmarks.")
        scorer = BENCHMARK_SCORER if is_benchmark else getattr(self.sets[split], "function", None)
        return [self.function, *filter(None, [self.engine, scorer])]
