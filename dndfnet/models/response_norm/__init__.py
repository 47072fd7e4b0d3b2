"""GoogLeNet's local response normalisation, as one operation with its own gradient.

With s = 1 + (α / 5) Σ x² over a channel and its four neighbours, y = x s^−β. Plain torch passes
over the network's largest maps many times for that. The kernels read and write each value once.
"""

SIZE, ALPHA, BETA = 5, 1e-4, 0.75
