# A datum for each fruit, with its files of all days.
pipeline:
  name: totals
input:
  group:
    - pfs: {repo: sales, glob: /*-(*).txt, group_by: $1}
transform:
  cmd: [sh, -e]
  stdin:
    - awk '{ sum += $1 } END { print sum }' "$PFS"/sales/* >"$PFS/out/$PACH_DATUM_sales_GROUP_BY.txt"
