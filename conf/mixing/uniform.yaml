policy: uniform
