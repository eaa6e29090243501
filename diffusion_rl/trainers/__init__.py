"""What to train, on what, with which loss. The loop that runs them is in `engine`."""
