"""The flood-filling task."""
