"""What a card would make of a call."""
