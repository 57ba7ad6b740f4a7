"""Finding the final answer in a text, and deciding whether two answers are the same."""

import re
import unicodedata
from collections.abc import Iterable
from fractions import Fraction

MAX_NUMBER_CHARACTERS = 1000
"""An answer with more characters than this is compared as text, never as a number."""
_MARK = re.compile(
    r"(?:(?P<hashes>(?<!\S)####)[ \t]*+|\b[Tt]he (?:final )?answer is\b:?+\s*+)(?P<answer>\S.*)"
)
_NEXT_SENTENCE = re.compile(r"(?<=[\d$)])\. (?=[A-Z])")
_WRAPPED = re.compile(r"\$([^$]+)\$|\\\((.+)\\\)|\\(?:text|textbf|mathbf)\{([^{}]+)\}|\(([A-Z])\)")
_MOST_WRAPPERS = 3
"""How many layers of notation, such as dollar signs or parentheses, are taken off an answer."""
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
_LATEX_SPACING = re.compile(r"\\[!,;: ]|\\left|\\right|\\(?=[$%])")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\s*(?:\{([^{}]+)\}|(\d))\s*(?:\{([^{}]+)\}|(\d))")
_SIGN = re.compile(r"([+-]?)\s*(.*)", re.DOTALL)
_WITH_POINT = re.compile(
    r"(?P<whole>[1-9]\d{0,2}(?:[, '_]\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3}|\d*)(?:\.(?P<part>\d*))?"
    r"(?:(?:[eE]|\s*(?:[x*\u00d7]|\\times|\\cdot)\s*10\^)\{?(?P<exponent>[+-]?\d{1,3})\}?)?"
)
_WITH_DECIMAL_COMMA = re.compile(r"(?P<whole>[1-9]\d{0,2}(?:[. ]\d{3})+|\d+),(?P<part>\d+)")
_MIXED_FRACTION = re.compile(r"(\d+) +(\d+/\d+)")
_SAME_CHARACTER = str.maketrans({"\u2212": "-", "\u2013": "-", "\u2044": "/", "\u066b": "."})


def final_answer(text: str) -> str:
    """Return what a worked solution marks as its answer, or else all of the text.

    The marks are GSM8K's `#### 12`, MATH's `\\boxed{12}`, and `The answer is 12.`
    """
    text = text.strip()
    if (boxed := _last_boxed(text)) is not None:
        return boxed
    marks = [(mark, _first_sentence(mark["answer"])) for mark in _MARK.finditer(text)]
    # Take the first mark, since a model that was shown examples goes on to a question of its own.
    for mark, answer in marks:
        is_a_heading = mark["hashes"] and mark["answer"].endswith(".") and mark.end() < len(text)
        if values_of(answer) and not is_a_heading:
            return answer
    certain = (answer for mark, answer in marks if not mark["hashes"] or mark.end() == len(text))
    return next(certain, text)


def is_among(given: str, answers: Iterable[str]) -> bool:
    """Whether a text is one of the right answers, or a number that equals one of them."""
    bare_given = _bare(given)
    return any(_are_same(bare_given, _bare(answer)) for answer in answers)


def _are_same(first: str, second: str) -> bool:
    if first.endswith("%") and second.endswith("%"):  # Else 0.5% would be 50%.
        first, second = first.rstrip("\\%"), second.rstrip("\\%")
    return first == second or not values_of(first).isdisjoint(values_of(second))


def _first_sentence(line: str) -> str:
    """Return the rest of a mark's line, up to any sentence that follows a number or a formula."""
    return _NEXT_SENTENCE.split(line, maxsplit=1)[0].strip().removesuffix(".")


def _bare(text: str) -> str:
    """Take off what stands around an answer: stars, a full stop, LaTeX's delimiters, or `(B)`'s."""
    text = unicodedata.normalize("NFC", text)
    text = text.strip().rstrip(".,;\u3002").strip("*").rstrip(".").strip() or text
    for _ in range(_MOST_WRAPPERS):
        if wrapped := _WRAPPED.fullmatch(text):
            text = wrapped[wrapped.lastindex or 0].strip()
    return text


def values_of(text: str) -> set[Fraction]:
    """Return the exact number that a text spells, if any. `50%` stands for both 50 and 0.5."""
    if len(text) > MAX_NUMBER_CHARACTERS:
        return set()
    text = _as_ascii(_LATEX_SPACING.sub("", _bare(text)).replace("{,}", ","))
    text = _LATEX_FRACTION.sub(
        lambda match: f" {match[1] or match[2]}/{match[3] or match[4]} ", text
    )
    is_percentage = (text := text.strip()).endswith("%")
    sign, digits = _SIGN.fullmatch(text.removesuffix("%").strip()).groups()  # type: ignore[union-attr]
    if (value := _unsigned(digits)) is None:
        return set()
    value = -value if sign == "-" else value
    return {value, value / 100} if is_percentage else {value}


def _as_ascii(text: str) -> str:
    """Spell the digits of any script in ASCII, and leave out currency signs."""

    def spelled(character: str) -> str:
        form = unicodedata.decomposition(character)
        if form.startswith("<fraction>"):
            return " " + unicodedata.normalize("NFKC", character)
        # Not every compatibility form: a superscript 2 after a 5 does not make 52.
        if form.startswith(("<wide>", "<noBreak>")) or character.isspace():
            character = unicodedata.normalize("NFKC", character)
        if unicodedata.category(character) == "Sc":
            return ""
        return str(unicodedata.decimal(character, character))

    return "".join(map(spelled, text)).translate(_SAME_CHARACTER)


def _unsigned(text: str) -> Fraction | None:
    if mixed := _MIXED_FRACTION.fullmatch(text):
        part = _unsigned(mixed[2])
        return None if part is None else int(mixed[1]) + part
    above, slash, below = text.partition("/")
    if not slash:
        return _decimal(text)
    numerator, denominator = _decimal(above.strip()), _decimal(below.strip())
    return numerator / denominator if numerator is not None and denominator else None


def _decimal(text: str) -> Fraction | None:
    """Read a comma as a separator of thousands wherever it can be one, so `1,500` is 1500."""
    match = _WITH_POINT.fullmatch(text) or _WITH_DECIMAL_COMMA.fullmatch(text)
    if not match or not (match["whole"] or match["part"]):
        return None
    whole, exponent = re.sub(r"\D", "", match["whole"]), match.groupdict().get("exponent")
    return Fraction(f"{whole or 0}.{match['part'] or 0}e{exponent or 0}")


def _last_boxed(text: str) -> str | None:
    if not (boxes := list(_BOX.finditer(text))):
        return None
    start, depth = boxes[-1].end(), 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[start : brace.start()].strip()
    return None
