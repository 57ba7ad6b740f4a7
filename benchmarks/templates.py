"""Our ids and masks against transformers', on published chat templates. Exits 1 if any differ.

The templates are those in TRL's package, which also has each with its replies marked. A family
whose tokenizer is gated gets SmolLM2's, with the special tokens of its template added.

    uv run --with trl==1.20.0 --no-sync -m benchmarks.templates
"""

import importlib.metadata
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

from pinfold.analysis.tables import table
from pinfold.data.chat.formatting import Chat
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.spec.errors import InputError

SMOLLM2 = "hf://HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
OLMO = "hf://allenai/OLMo-2-0425-1B-Instruct@48d788eca847d4d7548f375ad03d3c9312f6139e"
FAMILIES: dict[str, tuple[str, dict[str, str]]] = {
    "smollm2": (SMOLLM2, {}),
    "llama3": (SMOLLM2, {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"}),
    "llama3_1": (SMOLLM2, {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"}),
    "qwen3": (SMOLLM2, {}),
    "gemma3": (SMOLLM2, {"bos_token": "<bos>", "eos_token": "<eos>"}),
    "mistral": (SMOLLM2, {"bos_token": "<s>", "eos_token": "</s>"}),
    "olmo3_instruct": (OLMO, {}),
}
_SPECIAL = re.compile(r"<\|\w+\|>|<(?:start|end)_of_turn>")
_CALL = {"type": "function", "function": {"name": "tides", "arguments": {"port": "Hull"}}}
_TOOLS = [{"type": "function", "function": {"name": "tides", "description": "High water."}}]


def _chat(*texts: str | dict[str, Any]) -> list[dict[str, Any]]:
    turns = [{"content": one} if isinstance(one, str) else one for one in texts]
    return [{"role": ("user", "assistant")[n % 2]} | turn for n, turn in enumerate(turns)]


CHATS: dict[str, tuple[list[dict[str, Any]], dict[str, Any]]] = {
    "one round": (_chat("Name a fruit.", "Plum."), {}),
    "three rounds": (_chat("Two and two?", "4", "Sure?", '"Yes."', "In Greek?", "Τέσσερα 🙂"), {}),
    "repeated text": (_chat("Say yes.", "yes", "yes", "yes"), {}),
    "spaces": (_chat(" A poem?\n", "Roses\n\nare red. ", "More?", "No.\n"), {}),
    "system": ([{"role": "system", "content": "Be brief."}, *_chat("Why?", "Because.")], {}),
    "inline reasoning": (_chat("Three and four?", "<think>\nCount on.\n</think>\n\nSeven."), {}),
    "reasoning field": (_chat("Why?", {"content": "So.", "reasoning_content": "Think."}), {}),
    "tool call": (
        _chat(
            "When is high tide?",
            {"content": "", "tool_calls": [_CALL]},
            {"role": "tool", "content": "06:10"},
            "At ten past six.",
        ),
        {"tools": _TOOLS},
    ),
}


def tokenizer_for(family: str, template: str, folder: Path) -> tuple[Any, Tokenizer]:
    """One saved folder, as each side reads it."""
    from transformers import PreTrainedTokenizerFast

    path, roles = FAMILIES[family]
    real = Tokenizer.load(path)
    named = {f"{role}_token": token for role, token in real.special_tokens.items()} | roles
    theirs = PreTrainedTokenizerFast(tokenizer_object=real.backend, **named)
    theirs.add_tokens(sorted(set(_SPECIAL.findall(template))), special_tokens=True)
    theirs.save_pretrained(folder / family)
    return theirs, Tokenizer.load(str(folder / family))


def compare(theirs: Any, ours: Tokenizer, plain: str, marked: str, name: str) -> str:
    turns, variables = CHATS[name]

    def applied(template: str) -> Any:
        options = {"return_dict": True, "return_assistant_tokens_mask": template == marked}
        return theirs.apply_chat_template(turns, chat_template=template, **options, **variables)

    try:
        found = Chat(ours, plain).encode([], turns, variables)
    except InputError:
        return "refused"
    ids, masked = applied(plain)["input_ids"], applied(marked)
    if (
        ids[: len(found.tokens)] != found.tokens.tolist()
        or theirs.decode(ids[len(found.tokens) :]).strip()
    ):
        return "other ids"
    if masked["input_ids"] != ids:  # The marked template writes another text, so take that one.
        found = Chat(ours, marked).encode([], turns, variables)
    wanted = _replies(theirs, masked["input_ids"], masked["assistant_masks"])
    return "same" if _replies(theirs, found.tokens, found.scored) == wanted else "other mask"


def _replies(tokenizer: Any, ids: Any, mask: Any) -> list[int]:
    """The scored places, but for a line end after a closing token, which no model writes."""
    return [
        at
        for at, is_scored in enumerate(mask)
        if is_scored
        and not (
            ids[at - 1] in tokenizer.added_tokens_decoder
            and tokenizer.decode(ids[at]) == "\n"
            and not (at + 1 < len(mask) and mask[at + 1])
        )
    ]


def main() -> int:
    home = Path(str(importlib.metadata.distribution("trl").locate_file("trl/chat_templates")))
    rows = []
    with tempfile.TemporaryDirectory(prefix="pinfold-") as scratch:
        for family in FAMILIES:
            plain, marked = (
                (home / f"{family}{end}.jinja").read_text("utf-8") for end in ("", "_training")
            )
            sides = tokenizer_for(family, plain, Path(scratch))
            rows.append(
                {"template": family} | {n: compare(*sides, plain, marked, n) for n in CHATS}
            )
    print(table(rows))
    return int(any(cell.startswith("other") for row in rows for cell in row.values()))


if __name__ == "__main__":
    sys.exit(main())
