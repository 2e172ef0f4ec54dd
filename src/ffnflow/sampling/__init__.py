"""Where training and evaluation examples are centred."""
