"""From what a network predicts to segments."""
