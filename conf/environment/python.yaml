# Your own class with `reset` and `step`: add environment.factory=FILE.py:NAME.
name: python
