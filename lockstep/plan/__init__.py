"""`lockstep plan`: each strategy's memory and traffic for a model, with no GPU and no weights."""
