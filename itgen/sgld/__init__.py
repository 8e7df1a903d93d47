"""SGLD and its accounting. The public names are exported by `itgen` itself."""

__all__: list[str] = []
