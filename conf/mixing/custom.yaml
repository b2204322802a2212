# Your own: mixing.policy=my_module.my_policy. Further keys here are its arguments.
policy: ???
