"""What a program needs in order to run. Nothing here imports LLVM."""
