"""DeepSpeed's ZenFlow: a ZeRO backend with an optimizer step of its own."""
