"""OpenAI's HTTP protocol, with vLLM's additions: requests, responses and errors."""
