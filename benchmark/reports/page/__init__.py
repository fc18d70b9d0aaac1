"""The parts of the leaderboard page, which leaderboard_page.py puts together."""
