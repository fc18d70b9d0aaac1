"""What pages.py fills in. Each function is named in a page, and gets the arguments that stand there."""
