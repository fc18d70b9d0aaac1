"""Stored results and their statistics. Free of torch, so that reports start quickly."""
