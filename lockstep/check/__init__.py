"""`lockstep check`: a user's own job on several backends, beside plain PyTorch."""
