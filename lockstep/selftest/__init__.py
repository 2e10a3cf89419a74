"""`lockstep selftest`: whether this machine or cluster trains correctly, and how fast it communicates."""
