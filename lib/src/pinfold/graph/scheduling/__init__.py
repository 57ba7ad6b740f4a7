"""Starting the jobs of planned nodes, and following them to their end."""
