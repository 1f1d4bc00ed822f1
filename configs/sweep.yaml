# For 'wandb sweep', not for --config. Copy it, and fill in the two paths.
method: grid
metric: {name: val/score, goal: maximize}
parameters:
  data.source: {value: path/to/labelled}
  data.target: {value: path/to/unlabelled}
  model.alignment_weight: {values: [0.1, 1.0, 10.0]}
  model.epsilon: {values: [0.001, 0.01, 0.1]}
command: ["${env}", ckb, fit, --config, wandb, --config, method/ckb, "${args}"]
