"""A model from any source, its wrappers and its identity."""
