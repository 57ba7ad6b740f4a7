"""Turning the links in a function's output into files. This is in the function's id."""

import shutil
from pathlib import Path

from pinfold.guard.access import Access
from pinfold.guard.callers import Caller
from pinfold.guard.denials import Denial
from pinfold.guard.policy import Policy, with_link_targets
from pinfold.spec.errors import PinfoldError


def replace_links(folder: Path, policy: Policy | None) -> None:
    """Replace each symbolic link with a copy, since its target may be gone when it is read."""
    links = sorted(path for path in folder.rglob("*") if path.is_symlink())
    # This process is not guarded, so it would copy whatever a link names.
    access = Access(policy) if policy and links else None
    for link in links:
        target = link.resolve()
        if not target.exists() or link.parent.resolve().is_relative_to(target):
            raise PinfoldError(
                f"The function left {link.relative_to(folder)} as a link to nothing, or to a "
                "folder above it. Write the files themselves."
            )
        for path in with_link_targets(str(target)):
            if access and not access.allows("read", path, Caller.EXPERIMENT):
                advice = Denial("read", path).advice
                raise PinfoldError(
                    f"The function left {link.relative_to(folder)} as a link. {advice}"
                )
        link.unlink()
        shutil.copytree(target, link) if target.is_dir() else shutil.copyfile(target, link)
