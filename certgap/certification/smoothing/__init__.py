"""Randomised smoothing: confidence bounds, the certifier, and the noise that attacks use."""
