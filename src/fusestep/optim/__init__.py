"""The optimizer that users hold: its groups, modes, reports and step inside backward."""
