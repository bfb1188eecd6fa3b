# One reply to each task, which the reward grades.
name: none
