"""Keras networks, and models saved on disk."""
