#!/bin/sh
set -eu
name=$(basename "${texts:?}")
echo "measuring $name"
if grep -rq bad "$texts"; then exit 1; fi
find "$texts" -type f -exec cat {} + | wc -c | tr -d ' ' >"$PFS/out/$name"
