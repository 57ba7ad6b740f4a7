"""Python imports this as it starts."""

import faster_imports  # noqa: F401
