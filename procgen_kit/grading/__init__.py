"""The competition on one machine: its rules, a referee, scores and a leaderboard."""
