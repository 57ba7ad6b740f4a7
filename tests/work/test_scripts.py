"""Duplicates and quotes in every script, and in code and mathematics."""

import random

import numpy as np
import pytest
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

import pinfold as pf
from pinfold.nodes.map.work.decontaminate import decontaminate
from pinfold.nodes.map.work.minhash import band_hashes, first_of_cluster
from support.chat import write_rows

SETTINGS = pf.Deduplicate(name="unique", source="any")
ALPHABETS = {
    "thai": "กขคงจชดตทนบปพมยรลวสหอาเแโไ",
    "chinese": "".join(map(chr, range(0x4E00, 0x5200))),
    "japanese": "あいうえおかきくけこさしすせそたちつてとカキクケコ山川海空雨風",
}


def firsts(texts):
    return first_of_cluster(band_hashes(texts, SETTINGS), len(texts)).tolist()


@pytest.mark.parametrize(
    "texts",
    [
        ["return left * right", "return left / right", "return left - right", "return left, right"],
        ["if x == y:", "if x != y:", "if x <= y:", "if !x == y:", "if x = y:"],
        ["f(x-y)", "f(x,y)", "f'(x,y)", "f[x,y]", "xs[1:]", "xs[:1]", "xs[1]"],
        ["3.14", "314", "3,14", "3 14", "31 4", "-314", "314!", "314%", ".314", "x²", "x2"],
        ["ma", "má", "mà", "ปา", "ป่า", "ป้า", "はし", "ばし", "दिन", "दीन"],
        [
            "Compute (n+1)!",
            "Compute (n+1)",
            "Is n! large?",
            "Is n large?",
            "Find f' at 0",
            "Find f at 0",
        ],
        ["return end-start", "return end, start", "x = 'a'", "x = a", "a\u00b7b", "a:b"],
        ["+", "-", "->", "", "", "..."],
    ],
)
def test_what_differs_in_meaning_stays(texts):
    assert firsts(texts) == list(range(len(texts)))


@pytest.mark.parametrize(
    "texts",
    [
        ["A well known café, it seems.", "a well known CAFE\u0301\nit seems"],
        ["She said \u201cdon\u2019t\u201d!", 'she said "don\'t"'],
        ["total = a+b", "total=a + b"],
        ["ฉันชอบทะเล", "ฉัน\u200bชอบ ทะเล"],
        ["你好\uff0c世界。\uff21\uff22", "你好, 世界 ab"],
    ],
)
def test_what_differs_only_in_form_goes(texts):
    assert firsts(texts) == [0, 0]


@pytest.mark.parametrize("script", ALPHABETS)
def test_near_copies_are_found_without_spaces_and_other_texts_are_not(script):
    draws = random.Random(0)
    texts = ["".join(draws.choices(ALPHABETS[script], k=1500)) for _ in range(20)]
    copies = [text[:700] + ALPHABETS[script][:2] + text[705:] for text in texts]
    assert firsts(texts + copies) == [*range(20), *range(20)]


@pytest.mark.parametrize("similarity", [0.5, 0.7, 0.8, 0.9])
def test_the_chance_of_a_match_is_the_one_in_the_manual(similarity):
    """Texts of 396 words have 400 shingles, and share one for each word that they open with."""
    shared = round(800 * similarity / (1 + similarity))
    texts = [
        " ".join(f"w{pair}x{n if n < shared else f'{n}y{side}'}" for n in range(396))
        for pair in range(400)
        for side in (0, 1)
    ]
    found = np.mean(np.array(firsts(texts))[1::2] % 2 == 0)
    expected = 1 - (1 - (shared / (800 - shared)) ** 8) ** 14
    assert found == pytest.approx(
        expected, abs=0.003 + 3 * (expected * (1 - expected) / 400) ** 0.5
    )


def test_a_signature_does_not_depend_on_its_batch():
    texts = ["a + b", "", "ปลา 2 ตัว", "-", "one two three four five six seven", "(", "水"]
    alone = np.hstack([band_hashes([text], SETTINGS) for text in texts])
    assert np.array_equal(band_hashes(texts, SETTINGS), alone)


def test_clusters_are_the_connected_components():
    bands = np.random.default_rng(0).integers(1, 1500, (4, 500)).astype(np.uint64)
    edges = np.argwhere((bands[:, :, None] == bands[:, None]).any(0)).T
    _, labels = connected_components(coo_array((np.ones(len(edges[0])), edges)))
    expected = [labels.tolist().index(label) for label in labels]
    assert first_of_cluster(bands, 500).tolist() == expected and 50 < len(set(expected)) < 450


def kept(source, texts):
    rows = decontaminate(({"text": text} for text in texts), "text", {"quiz": source}, 12)
    return [row["text"] for row in rows]


QUOTED = {
    "ทะเลแห่งใดมีความเค็มมากที่สุดในโลกตามการสำรวจ": "ผลตามการสำรวจความคิดเห็นของประชาชนในโลก",
    "下列哪一种海洋动物可以在深海里生活超过一百年的时间": "他用了超过一百年的时间才明白这个道理",
    "満月の夜に潮が高い理由として正しいものはどれか": "敬語として正しいものはどれかと聞いた",
    "def area(w, h): return w * h + margin": "def area(w, h): return w / h + margin",
    "Solve for x if 3x + 4 = 19 and x > 0": "Solve for x if 3x - 4 = 19 and x > 0",
}


@pytest.mark.parametrize("layout", ["jsonl", "csv"])
def test_a_quoted_question_goes_and_a_text_that_only_resembles_it_stays(tmp_path, layout):
    rows = [{"id": "q1", "question": text, "choices": ["ก", "ข"], "answer": 0} for text in QUOTED]
    path = write_rows(tmp_path / f"quiz.{layout}", rows)
    if layout == "csv":
        (tmp_path / "quiz.csv").write_text("".join(f'"{text}",w,x,y,z,A\n' for text in QUOTED))
    quoting = [f"(1) {text.upper()}? ..." for text in QUOTED]
    assert kept(pf.Source(path=path), [*quoting, *QUOTED.values()]) == list(QUOTED.values())


def test_a_question_that_many_rows_share_is_a_quote_only_with_its_choice(tmp_path):
    stem = "Which of the following is true?"
    rows = [{"question": stem, "choices": [f"{n} is odd", "none"], "answer": "A"} for n in (1, 3)]
    source = pf.Source(path=write_rows(tmp_path / "quiz.jsonl", rows))
    texts = [f"{stem} A cat purrs.", f"{stem} 3 is odd.", stem, "3 is odd"]
    assert kept(source, texts) == [texts[0], *texts[2:]]


@pytest.mark.parametrize(
    ("question", "old", "new"),
    [
        ("He was there - or so they say - when the old barn burned down.", "-", "\u2014"),
        ("Tom has 3 apples, 4 pears, 5 plums and 6 figs. 2 are eaten.", ", ", ","),
        ("小明有苹果\uff0c3个给了小红\uff0c5个给了小刚\uff0c原来有多少个", "\uff0c", " "),
        ("The well-to-do man bought an X-ray machine and a T-shirt.", "-", " "),
    ],
)
def test_a_quote_is_found_however_it_is_punctuated(tmp_path, question, old, new):
    source = pf.Source(path=write_rows(tmp_path / "quiz.jsonl", [{"question": question}]))
    assert kept(source, [question.replace(old, new), "Other."]) == ["Other."]


def test_a_chats_question_is_its_users_turn_though_its_row_comes_twice(tmp_path):
    said = {"system": "You are a very helpful assistant.", "user": "Who wrote the novel Moby Dick?"}
    turns = [{"role": role, "content": text} for role, text in said.items()]
    rows = [{"id": name, "messages": turns} for name in ("a1", "a2")]
    source = pf.Source(path=write_rows(tmp_path / "quiz.jsonl", rows))
    texts = [f"{text} Bake bread." for text in said.values()]
    assert kept(source, texts) == texts[:1]
