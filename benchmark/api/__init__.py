"""The library call behind each command."""
