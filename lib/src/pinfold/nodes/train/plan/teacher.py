"""Refusing a teacher that a run cannot learn from."""

from collections.abc import Mapping

from pinfold.data.tokens.tokenizer import Tokenizer, tokenizer_digest
from pinfold.inference.model import Model
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.errors import InputError, brief
from pinfold.spec.node import Node, is_reference, split_reference
from pinfold.spec.paths import why_missing
from pinfold.store.cache import remembered_document


def check_teacher(run: Run) -> None:
    """Check a run's teacher, if it has one that exists by now."""
    if not run.distill or why_missing(path := run.distill.teacher):
        return
    teacher = Model(path)
    try:
        teacher.shape  # noqa: B018  (raises if this is no model)
    except InputError as error:
        raise InputError(
            f"distill.teacher of {run.label}: {error} For a run, give its node in launch.py, or "
            "its hf folder."
        ) from None
    if teacher.own or (teacher.shape.is_foreign and run.engine_name != "torch"):
        fix = "Choose one in Hugging Face format" if teacher.own else 'Set engine="torch"'
        raise InputError(
            f"The engine {run.engine_name} cannot run the teacher of {run.label}, {path}. {fix}."
        )
    _check_positions(run, path, teacher.positions)
    if not why_missing(run.data.tokenizer):
        _check_tokens(run, path, None)
    if run.rl and (theirs := teacher.vocab_size) < run.model.vocab_size:
        raise InputError(
            f"{run.label} can write {run.model.vocab_size:,} token ids, and its teacher {path} can "
            f"score only {theirs:,}. Lower model.vocab_size, or distill on a corpus."
        )


def check_coming_teacher(run: Run, nodes: Mapping[str, Node]) -> None:
    """Check a teacher that is itself a run, before that has been trained.

    The paths of the run and of the nodes must be absolute.
    """
    if not (run.distill and is_reference(run.distill.teacher)):
        return
    teacher = nodes.get(split_reference(run.distill.teacher)[0])
    if not isinstance(teacher, Run):
        return
    if teacher.model.is_native and not teacher.model.weights:  # Else it keeps its own positions.
        _check_positions(run, teacher.label, teacher.train.seq_len)
    if not any(why_missing(side.data.tokenizer) for side in (run, teacher)):
        _check_tokens(run, teacher.data.tokenizer, teacher.data.special_tokens)


def _check_positions(run: Run, teacher: str, positions: int) -> None:
    if 0 < positions < run.train.seq_len:
        raise InputError(
            f"The teacher of {run.label}, {teacher}, has {positions:,} positions. Lower the "
            f"student's train.seq_len from {run.train.seq_len:,} to that."
        )


def _check_tokens(run: Run, path: str, added: tuple[str, ...] | None) -> None:
    """Refuse a teacher's tokenizer unless every id is the same token as in the run's."""

    def compare() -> dict[str, str]:
        sides = (run.data, run.data.replace(tokenizer=path, special_tokens=added))
        ours, theirs = (Tokenizer.of(data).backend.get_vocab() for data in sides)
        if not (unequal := ours.items() ^ theirs.items()):
            return {"difference": ""}
        number = min(number for _, number in unequal)
        texts = (
            next((brief(token) for token in side if side[token] == number), "missing")
            for side in (ours, theirs)
        )
        return {"difference": "token {:,} is {} in the run's, and {}".format(number, *texts)}

    key = ["teacher", *map(tokenizer_digest, (run.data.tokenizer, path)), run.data.special_tokens]
    if difference := remembered_document([*key, added], compare)["difference"]:
        raise InputError(
            f"{run.label} and its teacher have different tokenizers: {difference} in that of "
            f"{path}. Give them one tokenizer, or have the teacher write a corpus with pf.Sample."
        )
