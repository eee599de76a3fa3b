"""What a parameter, its gradient and its state are, and how they lie in memory. Takes no step."""
