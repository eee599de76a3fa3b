"""The CPU back end: LLVM IR with explicit vectors, run on the threads of PyTorch."""
