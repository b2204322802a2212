# @package _global_
# It needs: pip install '.[mlflow]'
loggers:
  mlflow:
    _target_: lightning.pytorch.loggers.MLFlowLogger
    experiment_name: lockstep
    tracking_uri: ${oc.env:MLFLOW_TRACKING_URI,'sqlite:///mlflow.db'}
