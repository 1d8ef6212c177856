"""The files that the build side and the run side both know: the manifest, the schema and the tables."""
