"""What a paper's experiments are, and how their stored results are read."""
