"""OpenAI's HTTP protocol, with vLLM's additions: requests, replies and errors."""
