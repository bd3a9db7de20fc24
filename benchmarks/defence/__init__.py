"""How well each policy pays honest work, and only honest work, in simulation."""
