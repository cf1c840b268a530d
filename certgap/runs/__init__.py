"""Storage and processes: a run's folder, its identity, migrations, ranks and signals."""
