"""The small program in which a function runs, apart from its worker.

A second environment runs it too, so it and all that it imports must work in Python 3.10.
"""
