"""Programs from conda channels and second environments: locking them, and installing them."""
