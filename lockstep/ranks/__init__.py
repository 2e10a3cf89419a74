"""The processes of a job: starting them, connecting them, and noticing when they disagree."""
