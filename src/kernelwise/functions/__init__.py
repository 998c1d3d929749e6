"""The ops' public functions. Each is a signature and a docstring; `ops` defines the meaning."""
