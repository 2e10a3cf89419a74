"""Making a prepared model behave like a plain one, or raise where it can't."""
