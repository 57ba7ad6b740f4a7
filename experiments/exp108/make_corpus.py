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
    if not (0 < options.identity <= 1 and 0 < options.validation < 1):
        parser.error("--identity and --validation are shares, between 0 and 1")
    outputs = [options.output / f"{side}.jsonl.gz" for side in ("train", "validation")]
    if existing := [file for file in outputs if file.exists()]:
        parser.error(f"{existing[0]} exists already; delete it, or choose another folder")
    try:
        sequences, rows = _read_folder(options.structures)
    except StructureError as error:
        parser.exit(2, f"error: {error}\n")
    held_out = validation_indices(sequences, options.identity, options.validation)
    if not held_out:
        parser.exit(2, "error: all chains are alike. Add other proteins, or raise --identity.\n")
    try:
        options.output.mkdir(parents=True, exist_ok=True)
        for file, is_validation in zip(outputs, (False, True), strict=True):
            side = [row for index, row in enumerate(rows) if (index in held_out) == is_validation]
            # With no time in its header, the same structures give the same bytes.
            file.write_bytes(gzip.compress("".join(side).encode(), mtime=0))
            print(f"{file}: {len(side)} chains")
    except OSError as error:
        parser.exit(2, f"error: cannot write to {options.output}: {error.strerror}\n")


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
