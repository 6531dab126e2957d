"""OpenAI's Responses API, `/v1/responses`. Each request runs as a chat completion."""
