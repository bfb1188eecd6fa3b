"""MLflow, as a view of the run directory."""
