"""Preparing chats beside TRL, with the same ids and masks; and the memory of one long chat."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import corpora
from benchmarks.dpo import with_trl
from benchmarks.sft import SMOLLM, marked_template
from benchmarks.snapshots import snapshot
from benchmarks.timing import Measure

_PROGRAM = str(Path(__file__).with_name("chats_once.py"))
_CHATS, _SEQ_LEN = 50_000, 2048
_SHORT_CHAT_CHARACTERS, _ANY_LENGTH = 1_500_000, 2**22


def prepare(scratch: Path) -> Iterator[Measure]:
    scratch.mkdir()
    tokenizer = str(snapshot(SMOLLM))
    file, cores = corpora.chats(scratch / "chats.jsonl", _CHATS), len(os.sched_getaffinity(0))
    order = {"chats": str(file), "tokenizer": tokenizer, "seq_len": _SEQ_LEN}

    def in_trl(processes: int) -> dict[str, float]:
        folder = _with_order(scratch / f"trl-{processes}", order, processes=processes)
        (folder / "template").write_text(marked_template())
        with_trl(folder, _PROGRAM, "trl")
        return dict(json.loads((folder / "result.json").read_text()))

    ours = _in_pinfold(_with_order(scratch / "ours", order))
    theirs = min(map(in_trl, {1, cores}), key=lambda result: result["seconds"])
    if ours["digest"] != theirs["digest"]:
        raise RuntimeError("The ids or the masks differ from TRL's.")
    yield Measure(f"{_CHATS:,} chats, against TRL", ours["seconds"], theirs["seconds"], "s", 1 / 3)

    text = re.sub(r"\s+", " ", " ".join(corpora.speeches())) * 2
    for fate, seq_len in (("dropped", _SEQ_LEN), ("kept", _ANY_LENGTH)):
        peaks = []
        for characters in (_SHORT_CHAT_CHARACTERS, 10 * _SHORT_CHAT_CHARACTERS):
            rows = [{"prompt": "Go on.", "completion": text[:n].strip()} for n in (9, characters)]
            (file := scratch / "long.jsonl").write_text("\n".join(map(json.dumps, rows)))
            changes = {"chats": str(file), "seq_len": seq_len, "in_one_process": True}
            folder = _with_order(scratch / f"{fate}-{characters}", order | changes)
            peaks.append(_in_pinfold(folder)["peak_mib"])
        name = f"peak memory for a chat of 15 MB that is {fate}, against 1.5 MB"
        yield Measure(name, peaks[1], peaks[0], "MiB", 10)


def _with_order(folder: Path, order: dict[str, object], **more: object) -> Path:
    folder.mkdir()
    (folder / "order.json").write_text(json.dumps(order | more))
    return folder


def _in_pinfold(folder: Path) -> dict[str, float]:
    variables = os.environ | {"PINFOLD_CACHE": str(folder / "cache")}
    subprocess.run([sys.executable, "-P", _PROGRAM, "ours"], cwd=folder, env=variables, check=True)
    return dict(json.loads((folder / "result.json").read_text()))
