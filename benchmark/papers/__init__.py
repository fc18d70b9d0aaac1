"""The papers' experiments: what they are, how they are run, and how their stored results are read."""
