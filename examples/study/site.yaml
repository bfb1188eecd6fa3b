tracking:
  experiment: capitals
