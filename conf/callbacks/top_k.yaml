# Keep the checkpoints with the best val/score, in checkpoints/top_k/ in the run's folder.
top_k:
  _target_: lightning.pytorch.callbacks.ModelCheckpoint
  monitor: val/score
  mode: max
  save_top_k: 3
