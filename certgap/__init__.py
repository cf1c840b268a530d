"""Train certifiably robust image classifiers, certify them, attack them, and measure the gap."""

__version__ = "0.1.0"
