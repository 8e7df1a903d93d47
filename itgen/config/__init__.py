"""The keys of a config, and loading it. Nothing here imports a numerical library."""
