"""Detectors, which reject an input instead of classifying it."""
