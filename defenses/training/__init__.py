"""One trainer for every defense."""
