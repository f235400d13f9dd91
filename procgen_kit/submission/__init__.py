"""The competition's rules, and submitting by tag."""
