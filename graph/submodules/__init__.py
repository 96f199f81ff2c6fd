"""What lets a model keep the submodules, parameters and modes of the module that it came from."""
