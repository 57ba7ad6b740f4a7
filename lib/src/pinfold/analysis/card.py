"""The card of a model or a data set on Hugging Face."""

import re

from pinfold.analysis.tables import as_markdown
from pinfold.project.locks.entries import Publication
from pinfold.store.records import Row

_FRONT_MATTER = re.compile(r"(?s)---\r?\n.*?\n---\r?\n")


def card_of(publication: Publication, scores: Row, is_model: bool, own_text: str = "") -> str:
    """Return a result's card. `own_text` is a README that the result has, which comes first."""
    library = "library_name: transformers\n" if is_model else ""
    parts = [] if _FRONT_MATTER.match(own_text) else [f"---\n{library}tags:\n- pinfold\n---\n"]
    parts.append(own_text.rstrip() + "\n" if own_text else f"# `{publication['name']}`\n")
    parts.append(f"This is the node `{publication['id']}`. `pinfold.json` has its hashes.\n")
    if scores:
        rows = [{"metric": metric, "value": value} for metric, value in scores.items()]
        parts += ["## Scores\n", as_markdown(rows)]
    if lineage := publication.get("lineage"):
        names = {ancestor["id"]: ancestor["name"] for ancestor in lineage}
        ancestors = [
            {
                "node": ancestor["name"],
                "id": ancestor["id"],
                "experiment": ancestor["experiment"],
                "harness": (ancestor["harness"] or "unpinned")[:12],
                "reads": ", ".join(names.get(need, need) for need in ancestor["needs"]),
            }
            for ancestor in lineage
        ]
        parts += ["## Lineage\n", as_markdown(ancestors)]
    return "\n".join(parts)
