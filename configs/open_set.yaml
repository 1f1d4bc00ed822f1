# A row that fits no class of the source is predicted "unknown". It implies method/recommended.
model:
  open_set: true
