"""Scripts for environments that do not have this harness. None of them imports pinfold."""
