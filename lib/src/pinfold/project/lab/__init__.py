"""The lab's own Python packages, pinned by git revision."""
