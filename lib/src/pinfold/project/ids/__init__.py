"""What goes into a node's id, and how two ids differ."""
