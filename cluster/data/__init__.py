"""`LLMImagePredictor` and its Ray Data stages."""
