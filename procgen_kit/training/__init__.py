"""The one training loop: sample, learn, evaluate, call back, write results and save. No Ray."""
