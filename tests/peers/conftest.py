def pytest_collection_modifyitems(items):
    """Once JAX has started its threads, a fork is not safe, and `check_kernel` forks."""
    items.sort(key=lambda item: item.path.name == "test_array_libraries.py")
