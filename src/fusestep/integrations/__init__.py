"""Sets up other libraries' trainers. None of them is imported until it is used."""
