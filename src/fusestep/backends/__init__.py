"""Back ends run programs. None knows a rule, an option or a storage format."""
