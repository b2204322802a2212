"""What is on disk: the run folder, saved models, checkpoints, and their migrations."""
