"""Volumes and stored formats."""
