"""From a rule to a program: options, storage formats and stages. Knows no device."""
