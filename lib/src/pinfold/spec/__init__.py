"""What a run is: frozen dataclasses and pure builders. Imports nothing else of pinfold."""
