"""From values to a model's inputs."""
