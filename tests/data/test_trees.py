import hypothesis
import numpy as np
from hypothesis import strategies

from pinfold.data.batching.trees import TreeLayout, sizer
from pinfold.data.tokens.questions import Option, Question

TEXTS = strategies.lists(strategies.integers(0, 2), min_size=2, max_size=7)
QUESTIONS = strategies.lists(
    strategies.lists(TEXTS, min_size=2, max_size=3), min_size=1, max_size=9
)
SMALL = strategies.integers(1, 3)


@hypothesis.given(QUESTIONS, SMALL, SMALL, strategies.booleans())
def test_each_scored_token_sees_exactly_its_own_text(texts, devices, row_questions, shares):
    questions = [
        Question([Option(np.array(t, np.int32), np.arange(len(t)) >= len(t) // 2) for t in options])
        for options in texts
    ]
    passes = TreeLayout(devices, 12, row_questions, shares).passes(questions)
    pad, seen = sizer(passes[:1], lambda tokens: tokens, 12), {}
    for one in passes:
        rows = pad(one)
        assert rows.tokens.shape[1] <= max(12, one.size[0])
        assert len(one.members) == devices and max(map(len, one.members)) <= row_questions
        for members, *row in zip(one.members, *rows, strict=True):
            tokens, positions, ends, sources, targets, owners = row
            slots = [(n, k) for n in members for k in range(len(texts[n]))]
            for source, target, owner in zip(sources, targets, owners, strict=True):
                visible = [j for j in range(source + 1) if ends[j] > source]
                assert positions[visible].tolist() == list(range(len(visible)))
                if owner >= 0:
                    seen.setdefault(slots[owner], []).append([*tokens[visible], target])
    assert seen == {
        (n, k): [text[: end + 1] for end in range(len(text) // 2, len(text))]
        for n, options in enumerate(texts)
        for k, text in enumerate(options)
    }


def test_what_options_open_with_is_laid_out_once():
    texts = [[[9, 9, prompt, reply, 0] for reply in (1, 2)] for prompt in (3, 4)]
    questions = [Question([Option(np.array(t), np.arange(5) > 2) for t in pair]) for pair in texts]
    (one,) = TreeLayout(1, 8, 2, True).passes(questions)
    assert one.trees[0].tokens.tolist() == [9, 9, 3, 1, 2, 4, 1, 2]
