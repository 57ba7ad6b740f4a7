"""Running the checks, each in its own process, so that a crash or hang spares the other checks."""

import argparse
import contextlib
import datetime
import fnmatch
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pinfold.machine import gpu_memories, installed_versions
from pinfold.spec.errors import InputError, list_choices
from pinfold.spec.secrets import redact, secret_values
from pinfold.spec.terminal import escape_controls

Json = dict[str, Any]
CHECKS = {
    "store": "storage:check_store",
    "torch.devices": "with_torch:devices",
    "jax.devices": "with_jax:devices",
    "torch.collectives": "with_torch:collectives",
    "jax.collectives": "with_jax:collectives",
    "torch.attention": "with_torch:attention",
    "jax.attention": "with_levanter:attention",
    "torch.loss": "with_torch:loss",
    "jax.loss": "with_levanter:loss",
    "torch.float8": "with_torch:float8",
    "jax.float8": "with_jax:float8",
    "torch.training": "training:recovery",
    "jax.training": "training:recovery",
    "torch.speed": "training:speed",
    "jax.speed": "training:speed",
    "torch.plain_speed": "with_transformers:speed",
    "torch.bits": "training:bits",
    "jax.bits": "training:bits",
    "torch.float8_speed": "training:float8_speed",
    "jax.float8_speed": "training:float8_speed",
}
"""The function of each check, the most important first, since the time may run out."""
DEFAULT_MINUTES = 9.5
_CHECK_SECONDS = 240.0
_STATES = ("passed", "failed", "not run", "skipped")
"""A check's possible states.

A check is `skipped` if it does not apply to this machine, and `not run` if it lacks time or a
package. A machine can pass with checks that are `skipped`, but not with any that are `not run`.
"""
_PACKAGES = ("torch", "jax", "transformers", "marin-levanter", "flash-attn-4")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", default="doctor.json", metavar="FILE", help="the report")
    parser.add_argument("--store", metavar="STORE", help="default: a temporary folder")
    text = "only these checks, as in 'torch.*'; repeatable"
    parser.add_argument("--only", action="append", default=[], metavar="GLOB", help=text)
    text = f"for all checks together; default: {DEFAULT_MINUTES}"
    parser.add_argument("--minutes", type=float, default=DEFAULT_MINUTES, metavar="N", help=text)


def chosen(
    only: Sequence[str], minutes: float, output: Path, more: Sequence[str] = ()
) -> list[str]:
    """Return the names of the checks that `only` picks, once the options have been checked."""
    names = [*CHECKS, *more]
    for pattern in only:
        if not fnmatch.filter(names, pattern.lower()):
            raise InputError(f"No check is named {pattern!r}. {list_choices(pattern, names)}")
    if not 0 < minutes < float("inf"):
        raise InputError("--minutes must be a number above 0.")
    if output.is_dir() or not (output.parent.is_dir() and os.access(output.parent, os.W_OK)):
        raise InputError(f"Cannot write the report to {output}. Give --output another file.")
    patterns = [pattern.lower() for pattern in only] or ["*"]
    return [name for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]


def examine(
    output: Path, names: Sequence[str], store: str | None, minutes: float, expected: str | None
) -> Json:
    """Run the checks, writing the report after each. `expected` is the platform to require."""
    versions = installed_versions()
    report: Json = {
        "format": 1,
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "host": platform.node(),
        "python": platform.python_version(),
        "packages": {name: versions[name] for name in _PACKAGES if name in versions},
        "checks": [],
    }
    deadline = time.monotonic() + 60 * minutes
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    expected = expected or ("gpu" if not is_hidden and gpu_memories() else None)
    for name in names:
        started = time.monotonic()
        result = _run(name, {"store": store, "expected": expected}, deadline - started)
        add(
            report,
            {"name": name, **result, "seconds": round(time.monotonic() - started, 1)},
            output,
        )
    return report


def add(report: Json, check: Json, output: Path) -> None:
    report["checks"].append(check)
    states = {entry["state"] for entry in report["checks"] if entry["name"] != "store"}
    has_failed = any(entry["state"] in ("failed", "not run") for entry in report["checks"])
    # A machine on which nothing could be tried has not been proved.
    report["passed"] = not has_failed and states != {"skipped"}
    speeds = {entry["name"]: entry.get("tokens_per_second") for entry in report["checks"]}
    plain = speeds.pop("torch.plain_speed", None)
    report["against_plain"] = {n: round(s / plain, 3) for n, s in speeds.items() if s and plain}
    output.write_text(json.dumps(report, indent=1) + "\n")
    print(f"{check['name']}: {check['state']}", file=sys.stderr, flush=True)


def as_text(report: Json, output: Path) -> str:
    def line(check: Json) -> str:
        details = check.get("why") or ", ".join(_figures(check))
        return f"{check['name']:<20}{check['state']:<9}{details}"

    ratios = [f"{n} is {r:.2f} times the plain loop's." for n, r in report["against_plain"].items()]
    states = [check["state"] for check in report["checks"]]
    counts = ", ".join(f"{states.count(state)} {state}" for state in _STATES)
    return "\n".join([*map(line, report["checks"]), "", *ratios, f"{counts}. {output} has it all."])


def _figures(check: Json) -> Iterator[str]:
    for key, value in check.items():
        if key not in ("name", "state", "seconds") and isinstance(value, str | int | float):
            yield f"{key} {value:.3g}" if isinstance(value, float) else f"{key} {value}"


def _run(name: str, options: Json, seconds_left: float) -> Json:
    if seconds_left <= 0:
        return {"state": "not run", "why": "The time had run out. Raise --minutes, or use --only."}
    with tempfile.TemporaryDirectory(prefix="pinfold-") as scratch:
        log, answer = Path(scratch, "log"), Path(scratch, "answer.json")
        order = json.dumps(options | {"framework": name.rpartition(".")[0], "scratch": scratch})
        source = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
        with log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-Pm", "pinfold.doctor.check", CHECKS[name], order, answer],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(source)} | _devices_for(name),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        with process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(min(seconds_left, _CHECK_SECONDS))
            code = process.poll()
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        if code is None and seconds_left < _CHECK_SECONDS:
            return _run(name, options, 0)
        ending = f"ended with code {code}" if code is not None else f"took {_CHECK_SECONDS:.0f} s"
        result: Json = {"state": "failed", "why": f"Its process {ending}, with no answer."}
        result = json.loads(answer.read_bytes()) if answer.exists() else result
        if result["state"] == "failed":
            result["log"] = log.read_text(errors="replace").splitlines()[-40:]
            result = json.loads(redact(json.dumps(result), secret_values()))
        return result


def _devices_for(name: str) -> dict[str, str]:
    if name.endswith("speed"):
        return {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    return {"JAX_NUM_CPU_DEVICES": "2"} if name == "jax.collectives" else {}


def on_a_node(
    out: Path, names: list[str], store: str, minutes: float, expected: str, moment: str
) -> None:
    """Run the checks as a graph's function. `moment` gives each examination a new id."""
    examine(out / "doctor.json", names, store, minutes, expected)


def main() -> int:
    parser = argparse.ArgumentParser(prog="pinfold doctor", allow_abbrev=False)
    add_arguments(parser)
    options = parser.parse_args()
    try:
        names, output = (
            chosen(options.only, options.minutes, Path(options.output)),
            Path(options.output),
        )
        report = examine(output, names, options.store, options.minutes, None)
    except InputError as error:
        print(escape_controls(f"error: {error}"), file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 130
    print(escape_controls(as_text(report, output)))
    return int(not report["passed"])
