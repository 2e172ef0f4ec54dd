"""Users' data: arrays in any format, labelled volumes, and skeletons."""
