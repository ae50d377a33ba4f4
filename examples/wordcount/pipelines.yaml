# Map: one datum for each text, so an edit to one text counts only that text again.
pipeline:
  name: count
input:
  pfs:
    repo: texts
    glob: /**.txt
transform:
  code: ./count
  cmd: [sh, count.sh]
---
# Reduce: the glob / makes one datum of all the counts.
pipeline:
  name: total
input:
  pfs:
    repo: count
    glob: /
transform:
  code: ./total
  cmd: [sh, total.sh]
---
# A short script can stand in the spec itself.
pipeline:
  name: top
input:
  pfs:
    repo: total
    glob: /words.txt
transform:
  cmd: [sh]
  stdin:
    - head -n 5 "$total" > "$PFS/out/top.txt"
