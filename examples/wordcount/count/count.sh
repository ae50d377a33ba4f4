#!/bin/sh
# Counts the words of one text. The output has the text's own path, so no two datums collide.
set -eu
export LC_ALL=C
: "${texts:?Tusk sets this to the path of the text}"
out="$PFS/out/${texts#"$PFS/texts/"}"
mkdir -p "${out%/*}"
tr -cs '[:alpha:]' '\n' < "$texts" | tr '[:upper:]' '[:lower:]' | sed '/^$/d' | sort | uniq -c > "$out"
