"""Error messages for composing a model and for checking its inputs."""
