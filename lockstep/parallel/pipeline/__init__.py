"""Pipeline parallelism: each stage holds some of the repeated blocks, and micro-batches flow through them."""
