import math


def passes_chi_square(counts, weights):
    """Pearson's chi-square at the 0.1% level. Rare outcomes are pooled; an impossible one fails."""
    total, mass = sum(counts.values()), sum(weights.values())
    cells = [(counts[key], total * weight / mass) for key, weight in weights.items()]
    rare = [cell for cell in cells if cell[1] < 5]
    cells = [cell for cell in cells if cell[1] >= 5] + ([tuple(map(sum, zip(*rare, strict=True)))] if rare else [])
    statistic, freedom = sum((seen - expected) ** 2 / expected for seen, expected in cells), len(cells) - 1
    critical = freedom * (1 - 2 / (9 * freedom) + 3.09 * math.sqrt(2 / (9 * freedom))) ** 3  # Wilson and Hilferty
    return set(counts) <= set(weights) and statistic < critical
