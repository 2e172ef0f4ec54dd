"""What a network can learn. Each task is a folder, and the rest knows it only as a `Task`."""
