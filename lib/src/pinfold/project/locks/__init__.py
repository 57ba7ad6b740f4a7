"""An experiment's locked packages, and resolving them."""
