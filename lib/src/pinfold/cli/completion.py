"""Print the script that completes `uv run launch.py` and `uv run pinfold` in bash or zsh.

Source it after uv's own completion, which it keeps for all other commands.

examples:
  pinfold completion > ~/.pinfold-completion.sh
  echo 'source ~/.pinfold-completion.sh' >> ~/.bashrc
"""

import argparse
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from pinfold.workspace.result import Result


@dataclass(frozen=True, kw_only=True, repr=False)
class _Script(Result):
    script: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add nothing, since this command has no options of its own."""


def run(options: argparse.Namespace) -> Result:
    script = Path(__file__).with_name("completion.sh").read_text()
    return _Script(script=script, text=script.rstrip())


def answer_shell(parser: argparse.ArgumentParser) -> None:
    """If a shell is asking for completions, give them and exit."""
    if "_ARGCOMPLETE" in os.environ:
        import argcomplete

        argcomplete.autocomplete(parser, always_complete_options=False, append_space=False)


def offering(
    action: argparse.Action, words: Iterable[str] | Callable[[], Iterable[str]], files: bool = False
) -> None:
    """Set the completions that a shell offers for an argument. The default is file names."""

    def complete(prefix: str, **_: object) -> list[str]:
        from argcomplete.completers import FilesCompleter

        choices = words() if callable(words) else words
        return [*choices, *(FilesCompleter()(prefix) if files else ())]

    if words:
        vars(action)["completer"] = complete
