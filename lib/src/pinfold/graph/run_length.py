"""A run's length in steps and in tokens, from what its data really holds."""

from collections.abc import Mapping

from pinfold.data.prepare import prepare_split
from pinfold.data.raw import open_examples
from pinfold.data.records import read_records
from pinfold.spec.data import why_missing
from pinfold.spec.dpo import Dpo
from pinfold.spec.errors import InputError
from pinfold.spec.node import is_reference
from pinfold.spec.run import Run


def can_measure(run: Run) -> bool:
    """False if its length comes from data that another node has yet to make."""
    source = run.data.train
    if run.dpo:
        return not is_reference(source.path) or bool(source.pairs)
    is_read = run.train.epochs and not source.tokens
    return not (is_read and (is_reference(source.path) or is_reference(run.data.tokenizer)))


def measure(run: Run, inputs: Mapping[str, str]) -> tuple[int, int]:
    train = run.train
    if run.dpo:
        pairs, pair_tokens = _pairs(run, run.dpo, inputs)
        steps = train.steps_for_pairs(pairs)
        tokens = round(steps * train.batch_size * pair_tokens)
    else:
        steps = train.steps_for(_rows(run, inputs)) if train.epochs else train.total_steps
        tokens = steps * train.tokens_per_step
    if steps > 10**9:
        length = f"epochs={train.epochs}" if train.epochs else f"tokens={train.tokens}"
        raise InputError(f"train.{length} is more than the limit of 10^9 steps.")
    return steps, tokens


def _rows(run: Run, inputs: Mapping[str, str]) -> int:
    # A declared size gives the rows that it would fill with no padding.
    if declared := run.data.train.tokens:
        return -(-declared // run.train.seq_len)
    _require(run, "data.train.path", "data.tokenizer")
    if run.torch and run.data.train.raw:
        return len(open_examples(run, run.torch.load(), "train"))
    return prepare_split(run, "train", inputs).rows


def _pairs(run: Run, dpo: Dpo, inputs: Mapping[str, str]) -> tuple[int, float]:
    """With the tokens of one pair: their mean, or their limit if the pairs are not read."""
    from pinfold.data.preferences import trained_on, training_pairs

    source, most = run.data.train, 2 * run.train.seq_len
    if source.is_large:
        return trained_on(source.pairs or 0, dpo), most
    _require(run, "data.train.path")
    if why_missing(run.data.tokenizer):
        return trained_on(sum(1 for _ in read_records(source)), dpo), most
    pairs = training_pairs(run, dpo, inputs)
    return pairs.rows, float(pairs.column("tokens").mean())


def _require(run: Run, *settings: str) -> None:
    for setting in settings:
        if why := why_missing(run.get(setting)):
            raise InputError(f"The run's length needs {setting}, which is missing. {why}")
