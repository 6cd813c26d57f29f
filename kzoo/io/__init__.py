"""Reading and writing files: atomic writes, checkpoints and downloads."""
