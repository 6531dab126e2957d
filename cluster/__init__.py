"""Foveate on Ray: node drivers, tensor parallelism, the Ray Data predictor and the batch job."""
