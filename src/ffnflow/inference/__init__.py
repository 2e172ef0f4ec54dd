"""The one driver that applies a model to a volume. Nothing here knows a particular task."""
