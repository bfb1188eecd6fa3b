"""The code reward: find the program in a completion, and run the tests against it."""
