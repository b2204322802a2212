"""From the command line and `conf/` to typed settings, with Hydra."""
