"""Optional parts of training. Each is a `lockstep.Feature` in one file, and the core imports none of them."""
