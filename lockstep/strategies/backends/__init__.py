"""One module for each way of spreading a model over ranks. `base` says what each must provide."""
