"""How good a model or a segmentation is, judged on held-out volumes."""
