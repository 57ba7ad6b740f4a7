"""What decides the scores of each set of an evaluation."""

from pinfold.graph.site import Site
from pinfold.nodes.evaluate.plan.benchmarks import modules_of_benchmarks
from pinfold.nodes.evaluate.spec import Evaluate
from pinfold.nodes.function.models import Located
from pinfold.project.ids.identity import deciding_settings
from pinfold.spec.components import is_built_in
from pinfold.store.documents import digest
from pinfold.store.records import ScoredSet


def plan_sets(
    site: Site, node: Evaluate, model: Located, inputs: dict[str, str]
) -> dict[str, ScoredSet]:
    """A set's key holds only its own code, so a benchmark's packages rescore no other set."""
    settings, found = deciding_settings(node.to_dict()), {}
    for split in node.sets:
        own = [
            {name.removeprefix(split): one for name, one in values.items() if is_of(split, name)}
            for values in (settings, inputs)
        ]
        components = node.components_of(split)
        judges = [one for one in components if not is_built_in(one) and one != node.engine]
        code = site.imports.of_artifact(node, judges).inputs.get("code")
        measure = [split.partition(".")[0], own, code, node.rows, node.seq_len, node.chat_template]
        modules = modules_of_benchmarks(node, split)
        imports = site.imports.of_artifact(node, [*components, *model.components], modules).inputs
        key = [measure, model.digest, node.engine, imports, inputs.get("drift")]
        found[split] = ScoredSet(key=digest(key)[:32], measure=digest(measure)[:16])
    return found


def is_of(split: str, setting: str) -> bool:
    return f"{setting}.".startswith(f"{split}.")
