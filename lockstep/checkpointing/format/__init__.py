"""The checkpoint format: the manifest, the safetensors files, and planning and reading them."""
