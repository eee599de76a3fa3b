"""What this machine and this PyTorch give: private calls, signals, libraries and threads."""
