"""Attacks that adapt to the defense in front of them."""
