"""The two command lines: an experiment's `launch.py`, and `pinfold`."""
