"""What the loop can learn. A task supplies networks, examples, a loss and scores."""
