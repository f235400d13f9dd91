"""From an experiment file to validated trials that fit the machine."""
