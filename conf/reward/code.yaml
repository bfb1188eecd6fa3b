# Runs the program against the task's tests, in a sandbox.
name: code
