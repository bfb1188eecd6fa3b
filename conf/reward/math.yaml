# Compares the last \boxed{} answer with the task's.
name: math
