"""Expert parallelism: each rank holds some experts of every layer, and tokens reach them by all-to-all."""
