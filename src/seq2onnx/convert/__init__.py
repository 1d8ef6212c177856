"""The build side: a checkpoint in, an exported folder's files out. It never imports onnxruntime."""
