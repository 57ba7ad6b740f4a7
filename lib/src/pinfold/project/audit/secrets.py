"""Finding credentials and home directories in hand-written files, never quoting a secret."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from pinfold.project.audit.findings import Finding, matching_lines, written_text
from pinfold.spec.errors import InputError
from pinfold.spec.secrets import SECRET_NAME

_QUOTE = r"""\\?["']"""
_CREDENTIALS = {
    "a known kind of key": (
        r"\b(?:hf_[A-Za-z0-9]{20}|gh[pousr]_[A-Za-z0-9]{20}|github_pat_\w{20}|glpat-[\w-]{20}"
        r"|(?:AKIA|ASIA)[A-Z0-9]{16}|sk-[\w-]{20}|xox[abps]-[\w-]{10}|AIza[\w-]{35}|wandb_v1_\w{20})"
        r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY"
    ),
    "a key in a login": (
        r"(?i)(?:\bBearer |\blogin[ (]+(?:\w+=)?[\"']?)(?=[\w.-]{0,99}\d)[\w.-]{24}"
    ),
    "a password in a URL": r"://[^\s/@:\"'{$]{1,99}:(?!\d+/)[^\s@\"'{$<]{1,199}@",
    "a secret as a shell default": (
        rf"(?i)\$\{{\w{{0,60}}{SECRET_NAME}:?[-=](?:{_QUOTE})?[^\s$}}\"']"
    ),
    "a secret as a variable's default": (
        rf"(?i)(?:getenv|environ\.get|environ\.setdefault)\(\s*{_QUOTE}\w{{0,60}}{SECRET_NAME}{_QUOTE}"
        rf"\s*(?:,\s*(?:default\s*=\s*)?|\)\s*or\s+){_QUOTE}[^\"']"
    ),
    # A digit or quotes tell a value from a variable's name.
    "a secret's value": (
        rf"(?i){SECRET_NAME}(?:{_QUOTE}\]?)?[ \t]*[=:][ \t]*(?:{_QUOTE})?"
        r"(?=[\w+/=-]{0,99}\d)(?=[\w+/=-]{0,99}[a-z])[A-Za-z0-9][\w+/=-]{11,}(?![\w+/=(.\[-])"
        rf"|(?:password|passwd|secret)(?:{_QUOTE}\]?)?[ \t]*[=:][ \t]*"
        rf"{_QUOTE}[^\s\"'${{<]{{6,}}{_QUOTE}"
    ),
}
_PATTERNS = {what: re.compile(pattern) for what, pattern in _CREDENTIALS.items()}
_SEARCHED_BYTES = 2**20
_HOME = re.compile(
    r"(?:(?<![\w.}/-])|(?<=file://))(?:/(?:home|Users)/[\w.-]+|/root/|~[a-z][\w-]*/)"
    r"|\b[A-Z]:[\\/]{1,2}Users[\\/]{1,2}[\w.-]+"
)


def credential_findings(file: Path) -> Iterator[Finding]:
    text = written_text(file)
    kinds = {
        line: what for what, p in reversed(_PATTERNS.items()) for line in matching_lines(text, p)
    }
    for line, what in kinds.items():
        fix = "Revoke it, and read it from an environment variable that has no default."
        yield Finding(file, line, "credential", f"This holds {what}.", fix)


def refuse_credentials(file: Path) -> None:
    """Raise if a file holds a credential. Call this before copying it where others can read it."""
    if finding := next(iter(credential_findings(file)), None):
        raise InputError(f"{finding.file}:{finding.line}: {finding.message} {finding.fix}")


def refuse_hidden_credentials(root: Path, files: Iterable[Path]) -> None:
    """Raise if a hidden file, such as `.env`, holds a credential.

    Other files are not searched, because the text of a corpus can match by chance.
    """
    for file in files:
        parts = file.relative_to(root if root.is_dir() else root.parent).parts
        if any(part.startswith(".") for part in parts) and file.stat().st_size <= _SEARCHED_BYTES:
            refuse_credentials(file)


def refuse_keys(text: str, where: str) -> None:
    """Refuse text that holds a key of a known kind, whether or not the environment has it."""
    if _PATTERNS["a known kind of key"].search(text):
        raise InputError(
            f"{where} holds a key, and would be stored with it. Keep it in an environment "
            "variable, and name that in env."
        )


def without_credentials(text: str) -> str:
    """Return one argument or a short text, without the words in it that hold a credential."""
    for pattern in _PATTERNS.values():
        # A pattern may match only the start of a secret, so the rest of the word goes too.
        while match := pattern.search(text):
            text = text[: match.start()] + "***" + re.sub(r"^\S*", "", text[match.end() :])
    return text


def home_findings(file: Path) -> Iterator[Finding]:
    for line, match in matching_lines(written_text(file), _HOME).items():
        fix = "Use a path relative to the experiment, or a URL."
        yield Finding(file, line, "home-path", f"{match[0]} exists on one person's machine.", fix)
