# Predict one or several numbers.
data:
  task: regression
