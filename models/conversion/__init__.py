"""`from_torch`: traces a torch module's `forward`, composes a model from it, and checks that."""
