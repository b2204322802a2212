# Print the model's layers and their sizes before training.
model_summary:
  _target_: lightning.pytorch.callbacks.RichModelSummary
  max_depth: 3
