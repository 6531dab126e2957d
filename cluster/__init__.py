"""Foveate on Ray: the embedded cluster, the Ray Data predictor and the batch job."""
