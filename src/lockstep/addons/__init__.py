"""Each folder here is an add-on, which can be deleted. `lockstep/registry.py` says how they are found."""
