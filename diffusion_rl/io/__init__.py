"""Files, text, images, HTTP and the run folder."""
