"""Python imports this as it starts, so a child of a guarded process is guarded too."""

import importlib.util
import os

# A declared tool may be written in another Python, which has no harness.
if "PINFOLD_GUARD" in os.environ and importlib.util.find_spec("pinfold"):
    from pinfold.guard.guarding import guard_this_child

    guard_this_child()
