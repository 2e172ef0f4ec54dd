"""The ffnflow command."""
