"""Where files are and what they hold: what the build side and the run side share."""
