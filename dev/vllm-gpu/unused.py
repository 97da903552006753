"""Takes the place of a package that vLLM imports, and that the offline engine never calls."""


def __getattr__(name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return type(name, (), {})
