"""Reports, statistics, profiles and charts."""
