# This machine, with a resident rank for each GPU.
kind: local
