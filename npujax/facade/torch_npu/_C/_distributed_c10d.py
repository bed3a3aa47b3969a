class ProcessGroupHCCL:
    class Options:
        """Tunes a card's communicators, and changes nothing here."""

        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream = is_high_priority_stream
            self.hccl_config: dict[str, object] = {}
