from tuning.kit import clock, registry  # noqa: F401
