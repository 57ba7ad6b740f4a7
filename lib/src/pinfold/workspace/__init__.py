"""Every verb as a method of `Workspace`, with a typed result. Each module holds a few verbs."""

import importlib
import importlib.util
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pinfold.workspace import (  # noqa: F401
        archiving,
        auditing,
        bumping,
        collecting,
        comparing,
        creating,
        diffing,
        doctoring,
        evaluating,
        fitting,
        history,
        inspecting,
        lab_report,
        launching,
        listing,
        locking,
        measuring,
        packaging,
        pinned_workspace,
        planning,
        publishing,
        reporting,
        reproducing,
        staging,
        tuning,
        uploading,
        verifying,
        watching,
    )


def __getattr__(name: str) -> ModuleType:
    if not importlib.util.find_spec(f"{__name__}.{name}"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
