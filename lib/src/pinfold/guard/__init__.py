"""The guard: the experiment's code can use only what its node declares, and so has in its id.

It catches mistakes, and is no defence against hostile code.
"""
