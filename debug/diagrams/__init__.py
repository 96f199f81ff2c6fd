"""`diagram`: a drawing of a model's graph."""
