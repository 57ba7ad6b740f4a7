"""The audit hook, which checks what Python code opens, lists, runs and connects to."""

import os
import shlex
import shutil
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pinfold.guard import denials, system
from pinfold.guard.access import Access
from pinfold.guard.callers import Caller, find_caller
from pinfold.guard.denials import Action, Denial, DeniedError, DeniedListingError
from pinfold.processes.messages import ADDRESS_PREFIX

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CHANGING: dict[str, list[tuple[int, int | None]]] = {
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.mkdir": [(0, 2)],
    "os.chmod": [(0, 2)],
    "os.chown": [(0, 3)],
    "os.utime": [(0, 3)],
    "os.truncate": [(0, None)],
    "os.rename": [(0, 2), (1, 3)],
    "os.link": [(0, 2), (1, 3)],
    "os.symlink": [(1, 2)],
    "shutil.rmtree": [(0, 1)],
}
"""Maps an audit event to the argument indexes of each path that it changes and of its `dir_fd`."""
_ON_THE_LINK = ("os.remove", "os.rename", "os.symlink")
_SHELL_BUILT_INS = {"cd", "echo", "printf", "test", "[", "true", "false", "pwd", "kill", "time"}
_QUICK_ROOTS = 8
"""How many readable paths the hook's fast check of prefixes covers. The rest get the full check."""


class Hook:
    def __init__(self, access: Access) -> None:
        self._access, self._policy = access, access.policy

    def install(self) -> None:
        access, check_open = self._access, self._open
        checks: dict[str, Callable[[str, tuple[Any, ...]], None]] = {
            **dict.fromkeys(_CHANGING, self._change),
            **dict.fromkeys(("os.listdir", "os.scandir"), self._list),
            **dict.fromkeys(("subprocess.Popen", "os.exec", "os.posix_spawn"), self._start),
            "os.system": self._shell,
            "sqlite3.connect": self._database,
        }
        if not self._policy.network:
            checks |= dict.fromkeys(("socket.connect", "socket.sendto"), self._connect)
            checks |= dict.fromkeys(("socket.getaddrinfo", "socket.gethostbyname"), self._look_up)
        readable = [*self._policy.readable[:_QUICK_ROOTS], *access.own_folders, *access.python]
        reads = tuple(f"{folder}/" for folder in readable)
        writes = tuple(f"{folder}/" for folder in access.own_folders)

        # Python calls this for every event, so the usual ones cost a comparison or two.
        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event == "open":
                path, mode, flags = arguments
                roots = writes if flags & _WRITING else reads
                if type(path) is not str or not path.startswith(roots) or ".." in path:
                    check_open(path, mode, flags)
            elif event in checks:
                checks[event](event, arguments)

        sys.addaudithook(hook)

    def _deny(self, action: Action, target: str) -> DeniedError:
        denials.note(self._policy, denial := Denial(action, target))
        return DeniedError.of(denial)

    def _open(self, path: Any, mode: str | None, flags: int) -> None:
        if isinstance(path, int) or (caller := find_caller(self._policy)) is Caller.HARNESS:
            return
        path = os.fsdecode(path)
        # `rmtree` opens entries relative to a folder's descriptor, which the event leaves out.
        opener = sys._getframe(2).f_globals.get("__name__")
        if mode is None and not os.path.isabs(path) and opener in ("shutil", "os"):
            return
        action: Action = "write" if flags & _WRITING else "read"
        # A missing file gives its usual error, which libraries expect for optional files.
        if not self._access.allows(action, path, caller) and (
            action == "write" or os.path.exists(path)
        ):
            raise self._deny(action, self._as_declared(path))

    def _database(self, event: str, arguments: tuple[Any, ...]) -> None:
        self._open(os.fsdecode(arguments[0]).removeprefix("file:").partition("?")[0], "r", 0)

    def _list(self, event: str, arguments: tuple[Any, ...]) -> None:
        if isinstance(arguments[0], int):
            return
        path, caller = os.fsdecode(arguments[0] or "."), find_caller(self._policy)
        if os.path.isdir(path) and not self._access.allows("read", path, caller):
            error = self._deny("list", self._as_declared(path))
            if event == "os.scandir" and caller is Caller.EXPERIMENT:
                raise DeniedListingError(error.strerror)
            raise error

    def _change(self, event: str, arguments: tuple[Any, ...]) -> None:
        if (caller := find_caller(self._policy)) is Caller.HARNESS:
            return
        for place, descriptor in _CHANGING[event]:
            is_relative = descriptor is not None and arguments[descriptor] not in (None, -1)
            if is_relative or isinstance(arguments[place], int):
                continue
            path = os.path.abspath(os.fsdecode(arguments[place]))
            if event == "os.mkdir" and os.path.isdir(path):
                continue
            changed = os.path.dirname(path) if event in _ON_THE_LINK else path
            if not self._access.allows("write", changed, caller):
                raise self._deny("write", path)
        if event == "os.symlink":
            target, link = map(os.fsdecode, arguments[:2])
            self._open(os.path.join(os.path.dirname(link), target), "r", 0)

    def _start(self, event: str, arguments: tuple[Any, ...]) -> None:
        words = [os.fsdecode(word) for word in arguments[1]]
        program = os.fsdecode(arguments[0])
        folder = arguments[2] if event == "subprocess.Popen" else None
        self._check_command(program, words[1:], os.fsdecode(folder or "."))
        if os.path.basename(program) in system.SHELLS and words[1:2] == ["-c"] and words[2:]:
            self._shell(event, (words[2],))

    def _shell(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Check each command in a shell's line before the shell runs it.

        A shell would go on after a program that it cannot find, and might then exit with 0.
        """
        for program, *words in _commands_in(os.fsdecode(arguments[0])):
            if program not in _SHELL_BUILT_INS:
                self._check_command(program, [], ".")
            self._check_arguments(words)

    def _check_command(self, program: str, words: Sequence[str], folder: str) -> None:
        if (caller := find_caller(self._policy)) is Caller.HARNESS:
            return
        search = [self._policy.programs, os.path.dirname(sys.executable), self._policy.outer_path]
        if os.sep in program:
            executable = shutil.which(os.path.join(folder, program))
        else:
            executable = shutil.which(program, path=os.pathsep.join(search))
        if executable and not self._access.allows("run", executable, caller):
            raise self._deny("run", program)
        self._check_arguments(words)

    def _check_arguments(self, words: Sequence[str]) -> None:
        """Deny a command whose arguments name an undeclared file.

        Landlock would report the denial only to the program, and some machines have no Landlock.
        """
        if find_caller(self._policy) is Caller.EXPERIMENT:
            for word in words:
                is_path = word.startswith("/") and word.strip("/") and os.path.exists(word)
                if is_path and not any(
                    self._access.allows(action, word, Caller.EXPERIMENT)
                    for action in ("read", "run")
                ):
                    raise self._deny("read", word)

    def _connect(self, event: str, arguments: tuple[Any, ...]) -> None:
        connection, address = arguments
        if (caller := find_caller(self._policy)) is Caller.HARNESS:
            return
        if connection.family in (socket.AF_INET, socket.AF_INET6):
            raise self._deny("connect", f"{address[0]}:{address[1]}")
        if connection.family == socket.AF_UNIX:
            # multiprocessing's own sockets have no path, or lie in the temporary folder.
            path = os.fsdecode(address)
            if path.startswith(ADDRESS_PREFIX):  # A fork server would start unguarded processes.
                raise self._deny("connect", path.replace("\0", "@"))
            if not path.startswith("\0") and not self._access.allows("write", path, caller):
                raise self._deny("connect", path)

    def _look_up(self, event: str, arguments: tuple[Any, ...]) -> None:
        host = os.fsdecode(arguments[0] or "")
        is_this_machine = host in ("", "localhost", "127.0.0.1", "::1", socket.gethostname())
        if not is_this_machine and find_caller(self._policy) is not Caller.HARNESS:
            raise self._deny("connect", host)

    def _as_declared(self, path: str) -> str:
        """Return a path as a user would declare it: absolute, or a name if among module copies."""
        path = os.path.abspath(path)
        is_copy = os.path.dirname(path) in map(os.path.dirname, self._policy.code)
        return os.path.basename(path) if is_copy else path


def _commands_in(line: str) -> Iterator[list[str]]:
    """Yield the words of each command in a shell's line, as far as that can be told unexpanded."""
    lines = line.replace("\\\n", " ").replace("\n", "\n;")
    lexer = shlex.shlex(lines, posix=True, punctuation_chars="|&;()")
    lexer.whitespace_split = True
    try:
        tokens = [*lexer, ";"]
    except ValueError:  # The shell will say what is wrong with it.
        return
    words: list[str] = []
    for token in tokens:
        if token.strip("|&;()"):
            is_prefix = not words and ("=" in token or token in ("do", "then", "else", "if", "!"))
            words += [] if is_prefix else [token]
        elif words:
            yield words
            words = []
