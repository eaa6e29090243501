"""From a stage's config to its objects, and the one loop that trains them."""
