"""Settings, and facts about the chips as data."""
