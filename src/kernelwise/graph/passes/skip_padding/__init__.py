"""Rewrites a transformer to compute only its real tokens.

`proof.py` shows that padding reaches no real token, given conditions that `conditions.py` makes a
small graph of. `packing.py` then makes the graph that holds the real tokens of all sequences end to
end. `token_axes.py` follows the batch and the length through the nodes for both.
"""
