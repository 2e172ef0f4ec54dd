"""What a network is taught, made from labels."""
