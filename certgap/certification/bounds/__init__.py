"""Bound propagation: one rule a layer, intervals and CROWN."""
