from tuning.kit import registry  # noqa: F401
