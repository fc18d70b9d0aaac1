"""Views of results: tables and pictures."""
