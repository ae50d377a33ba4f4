- pipeline: {name: sizes}
  input: {pfs: {repo: texts, glob: /*}}
  transform: {code: code, cmd: [sh, size.sh]}
  datum_tries: 1
- pipeline: {name: pairs}
  input:
    join:
      - pfs: {repo: texts, glob: /(*), join_on: $1}
      - pfs: {repo: sizes, glob: /(*), join_on: $1}
  transform: {cmd: [sh, -c, 'cp "$sizes" "$PFS/out"']}
