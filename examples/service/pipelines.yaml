# Serves the newest commit of `site`. With no `internal_port`, each process gets its own $PORT, so a
# new one is up before the old one stops.
pipeline:
  name: web
input:
  pfs: {repo: site, glob: /}
service:
  external_port: 30080
transform:
  cmd: [sh, -ec, 'exec python3 -m http.server --directory "$site" "$PORT"']
