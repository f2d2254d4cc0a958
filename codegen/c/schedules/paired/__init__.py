"""A float32 matmul that trades a third of its multiplications for additions, for CPUs whose adders would be idle.

    x0 w0 + x1 w1 = (x0 + w1)(x1 + w0) - x0 x1 - w0 w1        (Winograd, 1968)

The sums of the last two terms, the *excess*, belong to a row alone and to a column alone, so each is found once. Steps
in the first third of the depth are paired with those in the second. The rest are multiplied plainly, which gives the
adders and the multipliers equal work. Every other pair has its signs turned, so that an excess does not grow steadily
where the numbers are all positive.

The sum of a row's number and a weight keeps the digits of both only if they are about as large. So both are first
scaled by powers of two, and those that are too uneven for any scale are not paired: `rows.py` and `weights.py`.
"""
