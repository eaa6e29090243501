"""The trainers of the race. Each runs in a process of its own, with the libraries that it needs."""
