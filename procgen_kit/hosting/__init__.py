"""A competition: private repositories, a queue of submissions, and a leaderboard."""
