"""The layouts in which chats are published, and one chat as tokens."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from pinfold.data.chat.chat_rows import ChatEncoder
from pinfold.data.chat.turns import (
    REASONING_FIELDS,
    Message,
    is_blank,
    is_scored,
    read_turns,
    refuse_weights,
    template_variables,
    text_turn,
)
from pinfold.data.formats.fields import squeezed, unread_fields
from pinfold.data.formats.records import RowRecord
from pinfold.data.sets.asking import has_roles
from pinfold.data.sets.pair_layouts import (
    FOR_TEMPLATES,
    PROMPTS,
    history_turns,
    is_among,
    prompt_in,
    system_turn,
    with_prompt,
)
from pinfold.data.tokens.questions import Option, Question, count_unknown

_USUAL_DIALOGUES = ("messages", "conversations", "conversation")
_OTHER_DIALOGUES = ("contents", "dialog", "dialogue", "data", "turns")
_WHOLE_REPLIES = ("completion", "output", "response")
_REPLIES = (*_WHOLE_REPLIES, "answer", "target", "targets", "solution")


@dataclass(frozen=True)
class Conversation:
    turns: list[Message]
    prompt_turns: int = 0
    """How many of the turns the row calls its prompt. Replies among them are not scored."""
    variables: dict[str, Any] = field(default_factory=dict)
    losses: list[str] = field(default_factory=list)


class ConversationEncoder(ChatEncoder):
    def encode(self, record: RowRecord, only_last: bool) -> Question | str:
        # `Sample` marks a reply that ran into its limit. It would teach the model to stop there.
        if record.fields.get("stopped") is False:
            return "cut_off"
        chat = read_conversation(record)
        turns, losses = chat.turns, list(chat.losses)
        replies = [n for n, turn in enumerate(turns) if turn["role"] == "assistant"]
        scored = [n for n in replies if is_scored(record, turns[n]) and n >= chat.prompt_turns]
        if not scored:
            return "without_a_reply"
        scored = scored[-1:] if only_last else scored
        if any(is_blank(turns[number]) for number in scored):
            return "blank"
        first, end = scored[0], scored[-1] + 1
        if any(turn["role"] == "user" and not turn["content"].strip() for turn in turns[:end]):
            losses.append("a user's turn is blank")
        if turns[end:]:
            losses.append("the turns after the last scored reply are left out")
        transcripts = self.transcripts(record, turns[:first], [turns[first:end]], chat.variables)
        if isinstance(transcripts, str):
            return transcripts
        (transcript,) = transcripts
        mask = transcript.scored
        for number, reply in transcript.replies.items():
            if first + number not in scored:
                mask[reply.prompt_end : reply.end] = False
        if not mask.any():
            return "blank"
        options = [Option(transcript.tokens, mask)]
        losses += transcript.losses
        return Question(options, 0, losses, count_unknown(options, self.tokenizer))


def read_conversation(record: RowRecord) -> Conversation:
    dialogue = _dialogue_field(record)
    if not (dialogue or record.names.intersection((*_USUAL_DIALOGUES, *_REPLIES))):
        raise record.lacking(
            "a chat needs 'messages', 'conversations', 'instruction' with 'output', or 'prompt' "
            "with 'completion'",
            "prompt",
        )
    if record.fields.get("label") is False:  # As KTO's data sets mark a reply to avoid.
        raise record.lost("label", "It marks this reply as a bad one. Remove such rows")
    refuse_weights(record, record.fields)
    turns, prompt_turns, used = _turns(record, dialogue)
    if not turns:
        return Conversation([])
    if record.fields.keys() <= set(used):
        return Conversation(turns, prompt_turns)
    used += [*FOR_TEMPLATES, *_copies(record, turns, used)]
    # Data sets give the whole chat, and beside it its question and its answer.
    losses = unread_fields(record, used, turns, turns, "Put its text into a turn")
    return Conversation(turns, prompt_turns, template_variables(record), losses)


def _dialogue_field(record: RowRecord) -> str | None:
    """Return the name of the field that lists the turns. A rarer name must hold a list of them."""
    for name in _OTHER_DIALOGUES:
        value = record.fields.get(name)
        # UltraChat's `data` has both sides' texts in turn, and MT-Bench's `turns` only a user's.
        is_both_sides = name in ("data", "dialog") and record.names.isdisjoint(_REPLIES)
        if isinstance(value, list) and (has_roles(value) or is_both_sides):
            return record.named([*_USUAL_DIALOGUES, name])
    return record.named(_USUAL_DIALOGUES)


def _read_dialogue(record: RowRecord, value: object) -> list[Message]:
    if isinstance(value, list) and all(isinstance(text, str) for text in value):  # As in LIMA.
        roles = itertools.cycle(("user", "assistant"))
        return [text_turn(record, role, text) for role, text in zip(roles, value, strict=False)]
    return read_turns(record, value, "user")


def _turns(record: RowRecord, dialogue: str | None) -> tuple[list[Message], int, list[str]]:
    """Return a row's turns, how many of them are the prompt, and the fields that they came from."""
    # MATH's `answer` is only the last line of its `solution`.
    is_worked = {"problem", "solution"} <= record.fields.keys()
    answer = record.named([*_WHOLE_REPLIES, "solution"] if is_worked else _REPLIES)
    turns = _read_dialogue(record, record.fields[dialogue]) if dialogue else []
    if turns and (turns[-1]["role"] == "assistant" or not answer):
        if dialogue and isinstance(record.fields[dialogue], str):
            raise record.error(f"{dialogue!r} is text. It must be a list of turns.")
        opening = [] if turns[0]["role"] == "system" else system_turn(record)
        return opening + history_turns(record) + turns, 0, [dialogue or ""]
    if not answer:
        return [], 0, []
    reply = record.fields[answer]
    reply = str(reply) if type(reply) in (int, float) else reply
    replies, used = read_turns(record, reply, "assistant"), [answer]
    if answer == "solution":
        used.append("answer")
    if (thought := record.named(REASONING_FIELDS)) and isinstance(record.fields[answer], str):
        replies[0][thought] = record.text(record.fields[thought], repr(thought))
        used.append(thought)
    prompt = record.fields[dialogue] if turns and dialogue else prompt_in(record)
    turns = with_prompt(record, prompt, replies)
    # Alpaca's history is trained on, and a prompt that is a list of turns is not.
    return turns, len(turns) - len(replies) if isinstance(prompt, list) else 0, used


def _copies(record: RowRecord, turns: list[Message], used: list[str]) -> list[str]:
    """Return the names of the fields that only repeat the turns."""
    dialogues = (
        name
        for name in (*PROMPTS, *_USUAL_DIALOGUES, *_OTHER_DIALOGUES, "history")
        if name in record.fields
    )
    copies = [name for name in dialogues if name not in used and is_among(turns, record, name)]
    # Alpaca's own file has each row once more, filled into a prompt of its own.
    parts = [record.fields.get(name) for name in ("instruction", "input", "output")]
    text = squeezed(record.fields.get("text"))
    is_filled_in = parts[0] and all(squeezed(part) in text for part in parts)
    return [*copies, "text"] if is_filled_in else copies
