"""From a model and images to per-sample outcomes."""
