"""The engine: options, scheduler, caches, model runner, sampler and detokenizer."""
