"""Scores, computed from counts that can be summed over examples and ranks."""
