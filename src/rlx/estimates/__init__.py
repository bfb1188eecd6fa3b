"""What a run will need of memory and disk, from its settings and its models' sizes."""
