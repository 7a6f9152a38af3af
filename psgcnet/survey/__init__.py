"""Survey totals: a model counts everything, and labeled samples correct it."""
