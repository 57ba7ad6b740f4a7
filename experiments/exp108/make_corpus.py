"""Turn a folder of PDB or mmCIF files into train.jsonl.gz and validation.jsonl.gz.

Contacts are the 4 Å stand-in that structures.py describes, not the published corpus's.
"""

import argparse
import gzip
import json
import sys
from pathlib import Path

from contacts import POSITIONS, document
from split import validation_indices
from structures import STRUCTURE_FILE, StructureError, read_chains


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("structures", type=Path, help="searched for .pdb, .ent, .cif and .mmcif, plain or .gz")
    add("output", type=Path, help="the folder to write to")
    add("--identity", type=float, default=0.5, help="chains this alike stay on one side (0.5)")
    add("--validation", type=float, default=0.1, help="the share of chains to hold out (0.1)")
    options = parser.parse_args()
    outputs = [options.output / f"{side}.jsonl.gz" for side in ("train", "validation")]
    if existing := [file for file in outputs if file.exists()]:
        parser.error(f"{existing[0]} exists already; delete it, or choose another folder")
    try:
        counts = write_corpus(
            options.output, options.structures, options.identity, options.validation
        )
    except StructureError as error:
        parser.exit(2, f"error: {error}\n")
    except OSError as error:
        parser.exit(2, f"error: cannot write to {options.output}: {error.strerror}\n")
    for file, count in zip(outputs, counts.values(), strict=True):
        print(f"{file}: {count} chains")


def write_corpus(
    out: Path, structures: Path, identity: float = 0.5, validation: float = 0.1
) -> dict[str, int]:
    """Returns the number of chains on each side."""
    if not (0 < identity <= 1 and 0 < validation < 1):
        raise StructureError("--identity and --validation are shares, between 0 and 1")
    sequences, rows = _read_folder(structures)
    if not (held_out := validation_indices(sequences, identity, validation)):
        raise StructureError("all chains are alike. Add other proteins, or raise --identity.")
    out.mkdir(parents=True, exist_ok=True)
    for side, is_validation in (("train", False), ("validation", True)):
        text = "".join(row for n, row in enumerate(rows) if (n in held_out) == is_validation)
        # With no time in its header, the same structures give the same bytes.
        (out / f"{side}.jsonl.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
    return {"train": len(rows) - len(held_out), "validation": len(held_out)}


def _read_folder(folder: Path) -> tuple[list[tuple[str, ...]], list[str]]:
    """Each chain's residues and its line of the corpus. Reports every bad file at once."""
    files = sorted(
        file
        for file in folder.rglob("*")
        if STRUCTURE_FILE.fullmatch(file.name) and file.is_file() and not file.name.startswith(".")
    )
    sequences, rows, problems = [], [], []
    for file in files:
        try:
            chains = list(read_chains(file))
        except StructureError as error:
            problems.append(str(error))
            continue
        usable = [chain for chain in chains if 2 <= len(chain.residues) <= POSITIONS]
        if len(usable) < max(1, len(chains)):
            print(
                f"{file}: left out what is not a protein of 2 to {POSITIONS} residues",
                file=sys.stderr,
            )
        for chain in usable:
            text = document(chain.entry, chain.residues, chain.contacts)
            sequences.append(tuple(chain.residues))
            rows.append(json.dumps({"entry": chain.entry, "document": text}) + "\n")
    if problems:
        raise StructureError("fix or remove these files:\n  " + "\n  ".join(problems))
    if not rows:
        raise StructureError(f"{folder} holds no protein in a .pdb, .ent, .cif or .mmcif file")
    return sequences, rows


if __name__ == "__main__":
    main()
