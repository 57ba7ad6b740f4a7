"""Auditing an experiment's Python for code from outside its folder and for unpinned inputs."""

import ast
import re
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path

from pinfold.project.audit.findings import Finding, is_allowed, matching_lines, written_text
from pinfold.project.project import FULL_HASH
from pinfold.spec.paths import has_revision

_HUB_CALLS = ("from_pretrained", "load_dataset", "hf_hub_download", "snapshot_download")
_HUB_SETTINGS = ("tokenizer", "model", "model_id", "model_name", "dataset", "repo_id")
_HUB_URL = re.compile(r"https://(huggingface\.co|hf\.co)/.*/resolve/(?![0-9a-f]{40}/)")
_LOCAL_NAMES = ("runs", "json", "csv", "text", "parquet", "arrow")
"""Names that are not on the Hub: the store's folder, and `load_dataset`'s built-in loaders."""
_PYTHONPATH = re.compile(r"\bPYTHONPATH\+?=")
_COPY_IT = "Copy the code in, or lock it as a dependency."
_PATH_EDITS = ("append", "insert", "extend", "remove", "pop", "clear")
_UNKNOWN = "\0"
"""A placeholder for a part of a string that is known only when the code runs."""
_Fault = tuple[str, str, str]


def code_findings(file: Path, experiment: Path, others: Collection[str]) -> Iterator[Finding]:
    text = written_text(file)
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        line = getattr(error, "lineno", None) or 1
        yield Finding(file, line, "unreadable", "This is not valid Python.", "Fix its syntax.")
        return
    module = _Module(tree, experiment, others)
    for node in ast.walk(tree):
        if isinstance(node, ast.stmt | ast.expr | ast.keyword):
            for fault in module.faults(node):
                if not is_allowed(text, node.lineno):
                    yield Finding(file, node.lineno, *fault)


def script_findings(file: Path) -> Iterator[Finding]:
    for line in matching_lines(written_text(file), _PYTHONPATH):
        yield Finding(file, line, "sys-path", "This edits sys.path, through PYTHONPATH.", _COPY_IT)


class _Module:
    def __init__(self, tree: ast.Module, experiment: Path, others: Collection[str]) -> None:
        self._experiment = experiment
        self._others = others
        self._constants: dict[str, str] = {}
        self._imported: dict[str, str] = {}
        self._parts: set[ast.AST] = set()
        """Strings that are only part of another, or a docstring, and are not judged alone."""
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                self._imported |= {a.asname or a.name: prefix + a.name for a in node.names}
            elif isinstance(node, ast.JoinedStr | ast.BinOp | ast.Expr):
                self._parts.update(ast.iter_child_nodes(node))
            elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                if isinstance(target, ast.Name) and _UNKNOWN not in (
                    text := self._text(node.value)
                ):
                    self._constants[target.id] = text

        joins = (node for node in ast.walk(tree) if isinstance(node, ast.JoinedStr | ast.BinOp))
        self._joined = set(map(self._text, joins))

    def faults(self, node: ast.AST) -> Iterator[_Fault]:
        if self._edits_path(node):
            yield (
                "sys-path",
                "This edits sys.path.",
                _COPY_IT,
            )
        if other := self._other_experiment(node):
            fix = "Copy what you need, or move it to lib/ or shared/."
            yield "cross-import", f"This reaches into another experiment, {other}.", fix
        if name := self._moving_input(node):
            fix = "Name all 40 digits of a commit: hf://OWNER/NAME@COMMIT, or revision=COMMIT."
            shown = name.replace(_UNKNOWN, "...")
            yield "no-revision", f"{shown} is named without a fixed revision.", fix

    def _edits_path(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            owner, _, method = self._dotted(node.func).rpartition(".")
            return (owner == "sys.path" and method in _PATH_EDITS) or method == "addsitedir"
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            return (
                self._dotted(node.value if isinstance(node, ast.Subscript) else node) == "sys.path"
            )
        return isinstance(node, ast.AugAssign) and self._dotted(node.target) == "sys.path"

    def _other_experiment(self, node: ast.AST) -> str | None:
        names: list[str] = []
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) and node.module else ""
            names = [module + alias.name for alias in node.names]
        elif isinstance(node, ast.Call) and node.args and "import" in self._dotted(node.func):
            names = [self._text(node.args[0])]
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
            names = [self._text(node.right).split("/")[0]]
        elif text := self._whole_string(node):
            names = re.findall(r"(?:^|/)(?:\.\.|experiments)/([\w-]+)(?:/|$)", text)
        firsts = (name.removeprefix("experiments.").split(".")[0] for name in names)
        return next((name for name in firsts if name in self._others), None)

    def _moving_input(self, node: ast.AST) -> str | None:
        if text := self._whole_string(node):
            # A bucket has no revisions, and counts by the hashes of its files.
            computed = re.search(rf"@[{{%]|^[^@]*@?{_UNKNOWN}", text)
            on_hub = re.match(r"hf://(?!buckets/).", text) and not computed
            completed = any(joined.startswith(f"{text}@") for joined in self._joined)
            moving = on_hub and not has_revision(text) and not completed
            return text if moving or _HUB_URL.match(text) else None
        setting = node.arg if isinstance(node, ast.keyword) else None
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            setting = node.target.id
        if (
            isinstance(node, ast.keyword | ast.AnnAssign)
            and node.value
            and setting in _HUB_SETTINGS
        ):
            name = self._text(node.value)
            return name if "/" in name and self._is_hub_name(name) else None
        if isinstance(node, ast.Call) and self._dotted(node.func).endswith(_HUB_CALLS):
            keywords = {keyword.arg: self._text(keyword.value) for keyword in node.keywords}
            first = (
                keywords.get("repo_id")
                or keywords.get("path")
                or keywords.get("pretrained_model_name_or_path")
            )
            name = self._text(node.args[0]) if node.args else first or ""
            revision = keywords.get("revision", "")
            fixed = FULL_HASH.fullmatch(revision) or _UNKNOWN in revision
            return name if self._is_hub_name(name) and not fixed else None
        return None

    def _is_hub_name(self, name: str) -> bool:
        shaped = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)
        first = name.split("/")[0]
        return (
            bool(shaped) and first not in _LOCAL_NAMES and not (self._experiment / first).exists()
        )

    def _whole_string(self, node: ast.AST) -> str:
        is_string = isinstance(node, ast.Constant | ast.JoinedStr | ast.BinOp)
        return self._text(node).lstrip(_UNKNOWN) if is_string and node not in self._parts else ""

    def _text(self, node: ast.AST) -> str:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            return node.value
        if isinstance(node, ast.JoinedStr):
            return "".join(map(self._text, node.values))
        if isinstance(node, ast.FormattedValue):
            return self._text(node.value)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            return self._text(node.left) + self._text(node.right)
        return self._constants.get(node.id, _UNKNOWN) if isinstance(node, ast.Name) else _UNKNOWN

    def _dotted(self, node: ast.AST) -> str:
        if isinstance(node, ast.Attribute):
            return f"{self._dotted(node.value)}.{node.attr}"
        return self._imported.get(node.id, node.id) if isinstance(node, ast.Name) else ""
