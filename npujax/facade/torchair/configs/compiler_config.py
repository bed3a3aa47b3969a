class CompilerConfig:
    """Takes any option, in any group. They tune Ascend's graph compiler, and change nothing here."""

    def __getattr__(self, name: str) -> "CompilerConfig":
        if name.startswith("_"):
            raise AttributeError(name)
        return vars(self).setdefault(name, CompilerConfig())
