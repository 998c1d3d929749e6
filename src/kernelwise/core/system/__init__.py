"""The machine and the process: hardware, files, locks and digests."""
