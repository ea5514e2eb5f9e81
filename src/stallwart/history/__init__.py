"""Records every run, and recalls earlier ones as evidence. `store` is the way in."""
