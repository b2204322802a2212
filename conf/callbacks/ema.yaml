# Validate and save a moving average of the weights. Not under DeepSpeed.
ema:
  _target_: lightning.pytorch.callbacks.EMAWeightAveraging
  decay: 0.99 # averages about the last 1 / (1 - decay) steps; keep that well below the run's length
