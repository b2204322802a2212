# @package _global_
# It needs: pip install comet-ml. Give your key in COMET_API_KEY.
loggers:
  comet:
    _target_: lightning.pytorch.loggers.CometLogger
    project: lockstep
    online: true
