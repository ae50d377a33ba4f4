# A spout has no input. It keeps running, and commits to its own repo.
pipeline:
  name: clock
spout: {}
transform:
  cmd: [sh, -e]
  stdin:
    - while true; do
    - '  date -u | pachctl put file "clock@master:/$(date +%s)"'
    - '  sleep 10'
    - done
---
pipeline:
  name: shout
input:
  pfs: {repo: clock, glob: /*}
transform:
  cmd: [sh, -e]
  stdin:
    - tr a-z A-Z <"$clock" >"$PFS/out/${clock##*/}"
