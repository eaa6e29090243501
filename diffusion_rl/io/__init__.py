"""Files, text, images, messages, HTTP and the hub."""
