"""Starting Python processes quickly, as copies of one that has already done their imports."""
