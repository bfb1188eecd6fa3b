"""Read-only views of run directories: samples, comparisons and the report page. Imports no torch."""
