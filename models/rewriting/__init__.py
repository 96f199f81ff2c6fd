"""Changes to a model's graph, which are checked by composing it again."""
