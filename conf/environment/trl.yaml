# A class written for TRL's environment_factory: add environment.factory=FILE.py:NAME.
name: trl
