"""Finding a source's files, naming them by their content, and copying them."""
