"""Telling when the files that a folder or a glob names are not one data set."""

import collections
import fnmatch
import glob
import os
import posixpath
import re
import shlex
from collections.abc import Callable, Mapping, Sequence

from pinfold.data.sources.file_names import format_of, split_name
from pinfold.spec.errors import InputError

_ANYWAY = "If they are all data, set all_files=true on this source."
_SPLIT = re.compile(r"(train|val|dev|test|eval|heldout|holdout)(ing|id|idation|uation)?(set|s)?")
_SAME_SPLIT = {"dev": "val", "heldout": "val", "holdout": "val", "eval": "test"}
_HUB_SHARD = re.compile(r"(train[^/]*)-\d{5}-of-\d{5}[^/]*$")
_SHARD_WORDS = {"of", "part", "shard", "set", "data", "split"}
_PAPERWORK = re.compile(
    r"(.*[._-])?((sha\d*|md5|b2|check)sums?|sha\d+|md5|urls|url_?list|manifest|metadata)([._-].*)?"
    r"|(readme|licen[cs]e)[._-].*|.*\.log\.txt|~\$.*"
    r"|(requirements|changelog|notice|copying|authors|citation|robots|file_?list|links)\.txt"
    r"|(state|stats|meta|info|index|config|vocab|dataset_dict|tokenizer.*)\.json"
)
_MOST_GROUPS_NAMED = 4


def refuse_strays(path: str, sizes: Mapping[str, int]) -> None:
    """Raise if the files are not one data set. `sizes` maps each path or URL to its size."""
    if len(sizes) < 2:
        return
    root = os.path.commonprefix(list(sizes)).rpartition("/")[0] + "/"
    names = {file.removeprefix(root): size for file, size in sizes.items()}
    plain = collections.Counter("".join(split_name(name)[:2]) for name in names)
    has_twins = max(plain.values()) > 1
    has_train = any(_split(name, by_first_word=True) == "train" for name in names)
    ways: dict[str, Callable[[str], str]] = {
        "files of more than one format": _kind,
        "one file twice, with and without compression": lambda name: (
            (split_name(name)[2].lower() if has_twins else "") or "plain"
        ),
        "more than one split": lambda name: _split(name, has_train) or "train",
        "more than one split for training": lambda name: (
            shard[1] if (shard := _HUB_SHARD.match(posixpath.basename(name))) else "train"
        ),
        "files that describe data": lambda name: "other" if _is_paperwork(name) else "data",
    }
    for what, group_of in ways.items():
        groups = collections.defaultdict(list)
        for name in names:
            groups[group_of(name)].append(name)
        if len(groups) > 1:
            # What is most likely the data comes first.
            order = sorted(
                groups.items(),
                key=lambda kv: (kv[0] not in ("train", "plain", "data"), -_size(kv[1], names)),
            )
            choices = [_choice(root, group, list(names)) for _, group in order[:_MOST_GROUPS_NAMED]]
            raise InputError(f"{path} holds {what}. Choose: {'; '.join(choices)}. {_ANYWAY}")


def refuse_copies(hashes: Mapping[str, str]) -> None:
    first: dict[str, str] = {}
    for file, sha256 in hashes.items():
        if (twin := first.setdefault(sha256, file)) != file:
            raise InputError(
                f"{file} has the same content as {twin}, which would count twice. Move one away, "
                f"or pick the others with a glob. {_ANYWAY}"
            )


def _size(group: Sequence[str], sizes: Mapping[str, int]) -> int:
    return sum(sizes[name] for name in group if not _is_paperwork(name))


def _kind(name: str) -> str:
    """Return a file's format, with `.json` apart: beside JSON lines it is usually metadata."""
    return "json" if split_name(name)[1].lower() == ".json" else str(format_of(name))


def _is_paperwork(name: str) -> bool:
    return bool(_PAPERWORK.fullmatch("".join(split_name(posixpath.basename(name))[:2]).lower()))


def _split_words(name: str) -> set[str]:
    return set(re.findall("[a-z]+", split_name(name)[0].lower()))


def _split(name: str, by_first_word: bool) -> str | None:
    """Return the split that a file's path names, if any.

    The split's word must end a name, as in `wiki.test.txt`, or with `by_first_word` start it, as
    in `test_prefs-0`. So `the-test-of-time.txt` is a text like any other.
    """
    for part in split_name(name)[0].lower().split("/"):
        words = [word for word in re.findall("[a-z]+", part) if word not in _SHARD_WORDS]
        for word in words[-1:] + words[:by_first_word]:
            if match := _SPLIT.fullmatch(word):
                return _SAME_SPLIT.get(match[1], match[1])
    return None


def _choice(root: str, group: Sequence[str], every: Sequence[str]) -> str:
    shown = ", ".join(group[:2]) + (f" and {len(group) - 2:,} more" if len(group) > 2 else "")
    pattern = _glob_for(group, every)
    return f"{shlex.quote(root + pattern)} for {shown}" if pattern else f"move all away but {shown}"


def _glob_for(group: Sequence[str], every: Sequence[str]) -> str | None:
    """Return the simplest glob that matches just the files of `group`, if there is one."""
    folder = os.path.commonprefix(list(group)).rpartition("/")[0]
    folder += "/" if folder else ""
    inside = [name.removeprefix(folder) for name in group]
    is_flat = not any("/" in name for name in inside)
    bases = list(map(posixpath.basename, inside))
    _, ending, compression = split_name(bases[0])
    end = ending + compression if all(b.endswith(ending + compression) for b in bases) else ""
    end = end or f"{ending}*"
    opening = glob.escape(re.sub(r"[\d.-].*", "", os.path.commonprefix(bases)).rstrip("_"))
    words = [f"*{word}*" for word in sorted(set.intersection(*map(_split_words, bases)))]
    near = [
        name
        for name in every
        if name.startswith(folder) and not (is_flat and "/" in name.removeprefix(folder))
    ]
    for start in ("*", f"{opening}*", *words):
        matched = [
            name for name in near if fnmatch.fnmatchcase(posixpath.basename(name), start + end)
        ]
        if matched == list(group):
            return f"{glob.escape(folder)}{'' if is_flat else '**/'}{start}{end}"
    return glob.escape(group[0]) if len(group) == 1 else None
