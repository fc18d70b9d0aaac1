"""From names and settings to configured methods, trained models and data."""
