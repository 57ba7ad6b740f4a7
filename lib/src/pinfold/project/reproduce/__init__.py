"""Making stored results again, and comparing them with the originals."""
