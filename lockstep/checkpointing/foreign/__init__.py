"""Other libraries' checkpoints: reading their files, and loading or converting them."""
