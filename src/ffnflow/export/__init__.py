"""Volumes and segmentations in the forms that viewers and proofreading tools read."""
