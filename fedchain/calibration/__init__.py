"""Measures a policy's error rates on simulated clients of the sponsor's own task."""
