"""Running a model on files: run configs, images and arrays in, rows of results out."""
