"""Selecting the chains that are short enough, with jq."""

import gzip
import subprocess
from pathlib import Path

_QUERY = """
select([.document | split(" ")[] | select(test("^<[A-Z]{3}>$"))] | length <= $most)
| {entry, side: $side, document}
"""


def select_chains(out: Path, max_residues: int, **sides: Path) -> dict[str, int]:
    """Write one file with the chains of all sides, each marked with its side."""
    counts = {}
    with (out / "chains.jsonl").open("wb") as selected:
        for side, file in sides.items():
            variables = ["--arg", "side", side, "--argjson", "most", str(max_residues)]
            rows = subprocess.check_output(
                ["jq", "--compact-output", *variables, _QUERY],
                input=gzip.decompress(file.read_bytes()),
            )
            selected.write(rows)
            counts[side] = rows.count(b"\n")
    return counts
