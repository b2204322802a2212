policy: round_robin
