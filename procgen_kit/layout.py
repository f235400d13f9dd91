"""The names of the files in a run directory and in a checkpoint."""

import re

RUN_FORMAT_VERSION = 1
RECORD, EXPERIMENT, ERROR = "run.json", "experiment.yaml", "error.txt"
RESULTS, TABLE = "result.json", "progress.csv"
SCORE = "score.json"
"""A graded run has this too."""
SUPERSEDED = "superseded"
"""The subfolder for results and checkpoints that a resumed run did not continue from."""

FOLDER_NAME = re.compile(r"checkpoint_(\d+)")
DESCRIPTION, POLICY, STATE = "checkpoint.json", "policy.safetensors", "training_state.pt"
BUFFERS = "buffers.pt.lz4"
PRETRAINED = "pretrained:"
"""With a game's name after it, this stands for the checkpoint of a shipped agent."""
