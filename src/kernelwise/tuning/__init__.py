"""The autotuner. Imports point down its layers: select, measure, store, task."""
