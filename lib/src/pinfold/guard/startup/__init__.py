"""The folder that a guarded process puts on PYTHONPATH for its children."""
