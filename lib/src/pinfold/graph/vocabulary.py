"""Growing a model's embeddings for tokens that were added to its tokenizer."""

from pinfold.data.pretrained import Pretrained
from pinfold.data.tokenizer import Tokenizer, tokenizer_digest
from pinfold.spec.data import Data, has_revision, why_missing
from pinfold.spec.run import Run
from pinfold.store.cache import remembered_document
from pinfold.store.documents import Document


def with_room_for_new_tokens(run: Run) -> Run:
    """An adapter cannot learn a new token, so the embeddings are then trained beside it."""
    data, weights, size = run.data, run.model.weights, run.model.vocab_size
    if not data.tokenizer or why_missing(data.tokenizer) or why_missing(weights or ""):
        return run
    # A model's own tokenizer on the hub fits it, and is not downloaded to plan.
    is_own = has_revision(data.tokenizer) and data.tokenizer == weights
    has_new = False
    if data.special_tokens or (weights and not is_own):
        found = _sizes(data)
        has_new = found["size"] > found["before"]
        # One whose learnt tokens do not fit is another model's, and is refused for that.
        size = max(size, found["size"]) if found["learnt"] <= size else size
    run = run.override({"model.vocab_size": size}) if size != run.model.vocab_size else run
    if run.adapter and (has_new or (weights and size > Pretrained(weights).model.vocab_size)):
        setting = next(filter(run.get, ("lora", "sft.lora", "dpo.lora")))
        return run.override({f"{setting}.embeddings": True})
    return run


def _sizes(data: Data) -> Document:
    def count() -> Document:
        ours, before = Tokenizer.of(data), Tokenizer.load(data.tokenizer)
        return {"size": ours.size, "before": before.size, "learnt": ours.learnt_size}

    key = ["vocabulary", tokenizer_digest(data.tokenizer), data.special_tokens]
    return remembered_document(key, count)
