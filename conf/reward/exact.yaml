# The stripped completion must equal the task's answer.
name: exact
