# Two of the models that `make demo` trains. Relative paths start at this file's folder.
defaults:
  examples: ../demo/zoo/examples/digits
  mean: 0.17
  std: 0.3
models:
  - {uri: ../demo/zoo/models/s0-0002.pt, model_id: third, label: 0, team: vision}
  - {uri: ../demo/zoo/models/s0-0003.pt, model_id: fourth, label: 1, team: supplier}
