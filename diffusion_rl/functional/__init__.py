"""Pure tensor maths. Nothing here knows of models, files or configs."""
