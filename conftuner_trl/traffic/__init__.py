"""For an application's live traffic. The core imports nothing from here, and finds what it needs by name."""
