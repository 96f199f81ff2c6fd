"""What composing and a model's entry say when something is wrong."""
