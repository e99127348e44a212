# Rerun the jobs that were killed, without asking.
rerun-incomplete: true
# Omit `code` and `software-env`: `Method.version` declares when a change to the code changes results.
rerun-triggers: [mtime, params, input]
