"""Faster ways to run a network on a CUDA device."""
