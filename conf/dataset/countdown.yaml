# Generated: reach a target with arithmetic on three numbers. dataset.path reads d1's files instead.
name: countdown
kind: countdown
