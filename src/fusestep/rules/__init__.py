"""The shipped rules, one family in each file. They use nothing that a user's rule cannot."""
