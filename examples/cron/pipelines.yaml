# Each tick is a new, empty file that is named for its time, and so a new datum.
pipeline:
  name: uptime
input:
  cron: {name: tick, spec: "@hourly"}
transform:
  cmd: [sh, -e]
  stdin:
    - uptime >"$PFS/out/${tick##*/}"
