"""Our own data: each stored format, its provenance, and the output that can be resumed."""
