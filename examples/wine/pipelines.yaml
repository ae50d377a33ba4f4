pipeline:
  name: prepare
description: Splits the wines into a training set and a validation set.
input:
  pfs: {repo: wine, glob: /wine.csv}
transform:
  code: code
  cmd: [python3, prepare.py]
---
pipeline:
  name: sweep
description: Trains a model for each file of parameters. A new file trains only its own.
input:
  cross:
    - pfs: {repo: prepare, glob: /}
    - pfs: {repo: params, glob: /*}
transform:
  code: code
  cmd: [python3, train.py]
  # scikit-learn is imported once, and not for each model.
  datum_stream: true
---
pipeline:
  name: best
description: Keeps the model with the highest accuracy.
input:
  pfs: {repo: sweep, glob: /}
transform:
  code: code
  cmd: [python3, pick.py]
---
pipeline:
  name: predict
description: Answers GET /?wine=13 numbers, divided by commas, with the grape variety.
input:
  pfs: {repo: best, glob: /}
service:
  external_port: 30080
transform:
  code: code
  cmd: [python3, serve.py]
