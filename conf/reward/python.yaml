# Your own function: add reward.function=FILE.py:NAME.
name: python
