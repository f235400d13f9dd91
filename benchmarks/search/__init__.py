"""The search for the competition's recipe. This folder is a workspace of candidate plug-ins."""
