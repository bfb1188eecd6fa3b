"""The work of each stage: read inputs, call the library, publish."""
