"""The judge, records, metrics and the run that produces them.

`certgap.evaluation.run.evaluate` works without a Trainer, and `certgap.evaluation.metrics` holds the torchmetrics.
This file imports neither, so that reading a run's records does not load PyTorch.
"""
