# A datum for each station that has both readings and a limit.
pipeline:
  name: alarms
input:
  join:
    - pfs: {repo: readings, glob: /(*).txt, join_on: $1}
    - pfs: {repo: limits, glob: /(*).txt, join_on: $1}
transform:
  cmd: [sh, -e]
  stdin:
    - awk -v limit="$(cat "$limits")" '$1 > limit + 0' "$readings" >"$PFS/out/$PACH_DATUM_readings_JOIN_ON.txt"
