"""Ready-made YAML configs for `certgap fit` and `certgap test`."""
