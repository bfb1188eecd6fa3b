# Scores a Reasoning Gym task with that task's own scorer, in the sandbox.
name: reasoning_gym
