"""What a record says of the guard."""

from collections.abc import Iterable
from typing import TypedDict

_MOST_LISTED, _MOST_SAID = 100, 3


class GuardReport(TypedDict):
    audit_hook: bool
    landlock: list[str]
    """The limits that the kernel enforced too, among `files`, `programs` and `network`."""
    denied: list[str]


def merged(reports: Iterable[GuardReport | None]) -> GuardReport | None:
    """Combine the reports of a node's attempts or parts: what held in all, and every denial."""
    if not (present := list(filter(None, reports))):
        return None
    return {
        "audit_hook": all(report["audit_hook"] for report in present),
        "landlock": [
            name
            for name in present[0]["landlock"]
            if all(name in report["landlock"] for report in present)
        ],
        "denied": sorted({denial for report in present for denial in report["denied"]})[
            :_MOST_LISTED
        ],
    }


def denial_notice(report: GuardReport | None) -> str | None:
    """Return the message of a node that finished although something was denied to it."""
    if not (report and (denied := report["denied"])):
        return None
    more = f", and {len(denied) - _MOST_SAID} more" if len(denied) > _MOST_SAID else ""
    return (
        f"It went on after it was not allowed to {'; '.join(denied[:_MOST_SAID])}{more}. Declare "
        "what it needs in inputs, env, tools or network."
    )
