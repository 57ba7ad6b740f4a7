"""contacts-v1: a protein chain as a document of its residues and the contacts between them.

The format and vocabulary are those of Open Athena's MarinFold. Run this file to write `tokenizer/`.
"""

import hashlib
import json
import random
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer, models, pre_tokenizers

CONTEXT = 8192
POSITIONS = 2000
MIN_SEPARATION = 6
MIN_DEGREE = 0.001

AMINO_ACIDS = (  # noqa: SIM905
    "ALA ARG ASN ASP CYS GLN GLU GLY HIS ILE LEU LYS MET PHE PRO SER THR TRP TYR VAL"
).split()
_PARENTS = {"MSE": "MET", "SEC": "CYS", "CSO": "CYS", "SEP": "SER", "TPO": "THR", "PTR": "TYR"}
_PARENTS |= dict.fromkeys(["HSD", "HSE", "HSC", "HSP", "HIP"], "HIS")
_ATOMS = (  # noqa: SIM905
    "C CA CB CD CD1 CD2 CE CE1 CE2 CE3 CG CG1 CG2 CH2 CZ CZ2 CZ3 N ND1 ND2 NE NE1 NE2 NH1 NH2 NZ "
    "O OD1 OD2 OE1 OE2 OG OG1 OH SD SG OXT"
).split()


class Contact(NamedTuple):
    i: int
    j: int
    degree: float


def vocabulary() -> list[str]:
    """In id order. Many tokens belong to an earlier format, and keep their ids here unused."""
    names = [
        *("pad", "eos", "contacts-v1", "n-term", "c-term", "contact", "think"),
        *("contacts-and-distances-v1", "begin_sequence", "begin_statements", "end"),
        *(f"{reach}-range-contact" for reach in ("long", "medium", "short")),
        "distance",
        *(f"d{half / 2:.1f}" for half in range(1, 65)),
        *("plddt_lt70", *(f"plddt_{low}_{low + 5}" for low in range(70, 100, 5))),
        *AMINO_ACIDS,
        *_ATOMS,
        *(f"p{position}" for position in range(2701)),
        "UNK",
    ]
    return [f"<{name}>" for name in names]


def canonical_residue(name: str) -> str:
    name = name.strip().upper()
    return name if name in AMINO_ACIDS else _PARENTS.get(name, "UNK")


def document(entry: str, residues: Sequence[str], contacts: Iterable[Contact]) -> str:
    """The entry's name seeds every draw, and the order of the draws is part of the format."""
    length = len(residues)
    if not 2 <= length <= POSITIONS:
        raise ValueError(f"{entry} has {length} residues; contacts-v1 takes 2 to {POSITIONS}")
    draws = random.Random(int(hashlib.sha1(entry.encode()).hexdigest()[:8], 16))
    start = draws.randrange(POSITIONS)
    at = [f"<p{(start + k) % POSITIONS}>" for k in range(length)]

    sequence = [f"{at[k]} <{canonical_residue(name)}>" for k, name in enumerate(residues)]
    sequence += [f"<n-term> {at[0]}", f"<c-term> {at[-1]}"]
    draws.shuffle(sequence)

    kept = [c for c in sorted(contacts) if c.j - c.i >= MIN_SEPARATION and c.degree >= MIN_DEGREE]
    kept.sort(key=lambda contact: -contact.degree)
    del kept[(CONTEXT - 8 - 2 * length) // 3 :]
    draws.shuffle(kept)
    pairs = [(j, i) if draws.random() < 0.5 else (i, j) for i, j, _ in kept]
    statements = [f"<contact> {at[first]} {at[second]}" for first, second in pairs]

    return " ".join(
        ["<contacts-v1>", "<begin_sequence>", *sequence, "<begin_statements>", *statements, "<end>"]
    )


def write_tokenizer(folder: Path) -> None:
    ids = {token: number for number, token in enumerate(vocabulary())}
    tokenizer = Tokenizer(models.WordLevel(ids, unk_token="<UNK>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<pad>", "<eos>"])
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(tokenizer.to_str() + "\n")
    roles = {"eos_token": "<eos>", "pad_token": "<pad>", "unk_token": "<UNK>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(roles) + "\n")


if __name__ == "__main__":
    write_tokenizer(Path(__file__).with_name("tokenizer"))
