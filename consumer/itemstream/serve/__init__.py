"""`itemstream serve`: a web page and an HTTP API over a group's checkpoints and past snapshots."""
