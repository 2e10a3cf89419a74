"""What Lockstep knows of a model: its parameters, buffers and blocks."""
