"""Choosing the chains to score, and drawing a prompt for each of their rollouts."""

import json
import random
from collections.abc import Iterable
from pathlib import Path

from chains import POSITIONS, Chain, parse, read_rows


def choose(out: Path, documents: Path, count: int, rollouts: int) -> dict[str, int]:
    """The shortest. `documents.jsonl` has each prompt with its true contacts, to learn by heart."""
    chains = [(parse(row["entry"], row["document"]), row) for row in read_rows(documents)]
    chosen = sorted(chains, key=lambda one: len(one[0].residues))[:count]
    drawn = [draw(chain, number) for chain, _ in chosen for number in range(rollouts)]
    _write(out / "chains.jsonl", (row for _, row in chosen))
    _write(out / "prompts.jsonl", (prompt for prompt, _ in drawn))
    _write(out / "documents.jsonl", ({"document": document} for _, document in drawn))
    return {"chains": len(chosen), "longest": len(chosen[-1][0].residues)}


def draw(chain: Chain, number: int) -> tuple[dict[str, object], str]:
    """With a new start and a new order: a row for the sampler, and the whole document."""
    draws, length = random.Random(f"{chain.entry} {number}"), len(chain.residues)
    start = draws.randrange(POSITIONS)
    at = [f"<p{(start + k) % POSITIONS}>" for k in range(length)]
    sequence = [f"{place} <{name}>" for place, name in zip(at, chain.residues, strict=True)]
    sequence += [f"<n-term> {at[0]}", f"<c-term> {at[-1]}"]
    pairs = [draws.sample([at[i], at[j]], 2) for i, j in sorted(chain.contacts)]
    draws.shuffle(sequence)
    draws.shuffle(pairs)
    prompt = " ".join(["<contacts-v1>", "<begin_sequence>", *sequence, "<begin_statements>"])
    document = " ".join([prompt, *(f"<contact> {a} {b}" for a, b in pairs), "<end>"])
    row = {"entry": chain.entry, "start": start, "prompt": prompt, "max_tokens": 6 * length + 128}
    return row, document


def _write(file: Path, rows: Iterable[object]) -> None:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
