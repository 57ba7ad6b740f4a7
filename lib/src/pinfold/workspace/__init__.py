"""Every verb as a method of `Workspace`, with a typed result."""
