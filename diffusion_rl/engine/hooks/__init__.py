"""All that looks at the model between updates, and changes nothing in it."""
