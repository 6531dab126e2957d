"""The sampler, its logits processors and structured output."""
