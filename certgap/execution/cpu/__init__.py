"""Faster ways to compute single layers on a CPU."""
