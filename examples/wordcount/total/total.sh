#!/bin/sh
# Adds up the counts of all texts, most frequent word first.
set -eu
export LC_ALL=C
find "$PFS/count" -type f -exec cat {} + |
  awk '{ total[$2] += $1 } END { for (word in total) print total[word], word }' |
  sort -k1,1nr -k2,2 > "$PFS/out/words.txt"
