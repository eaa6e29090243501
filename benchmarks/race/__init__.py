"""A race against other trainers, to goals that count only while the pictures stay varied and real."""
