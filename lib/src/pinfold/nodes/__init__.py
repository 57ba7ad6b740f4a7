"""The kinds of node. Each folder holds one kind's settings, its planning and its work."""
