"""`fuse`: records the step of another library's optimizer, and runs it through our compiler."""
