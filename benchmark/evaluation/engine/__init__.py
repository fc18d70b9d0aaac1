"""The one way in which work is planned, run, stored and resumed."""
