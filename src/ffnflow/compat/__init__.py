"""The flags, axis orders and files of the original FFN tools."""
