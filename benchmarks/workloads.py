"""The synthetic data sets of the benchmarks, as dicts of arrays."""

import numpy as np

YEAR_COUNT = 10
WORKERS_PER_FIRM = 23


def make_dense_data(n, control_count, seed=0):
    """Return `n` rows of y, x and correlated controls z0, z1, ... The true slope is 2."""
    draw_normal = np.random.default_rng(seed).standard_normal
    common_factor = draw_normal(n)
    data = {f"z{j}": 0.5 * common_factor + draw_normal(n) for j in range(control_count)}
    control_mean = sum(data.values()) / control_count
    x = common_factor + draw_normal(n)
    return {"y": 2 * x + control_mean + draw_normal(n), "x": x, **data}


def make_panel_data(n, network, seed=0, shuffle=False):
    """Return a simulated worker-firm panel of about `n` rows over ten years, as a dict of arrays.

    The true slope is 1. Rows are sorted by worker and year unless `shuffle` is true. `network`
    selects how workers move between firms:

    - "random": each worker is in a random firm each year.
    - "chain": each worker moves to the next firm each year, so the firms form one ring.
    - "local": 2% of workers move each year, to a firm whose index differs by at most 25.
    - "market": 5% move each year, to any of many firms of very unequal size.
    - "map": the firms form a grid, and each worker moves among four adjacent firms.
    """
    rng = np.random.default_rng(seed)
    worker_count = n // YEAR_COUNT
    firm_count, row_count = max(worker_count // WORKERS_PER_FIRM, 2), worker_count * YEAR_COUNT
    id_columns = {
        "worker": np.repeat(np.arange(worker_count), YEAR_COUNT),
        "year": np.tile(np.arange(YEAR_COUNT), worker_count),
    }
    if network == "local":
        firm_index_steps = np.where(
            rng.random(row_count) < 0.02, rng.integers(-25, 26, row_count), 0
        )
        firm_index_steps[::YEAR_COUNT] += rng.integers(firm_count, size=worker_count)
        firm_index = firm_index_steps.reshape(worker_count, YEAR_COUNT).cumsum(axis=1).ravel()
    elif network == "market":
        relative_firm_sizes = np.arange(1, 7 * firm_count) ** -0.9
        firm_count = len(relative_firm_sizes)
        is_move = (rng.random(row_count) < 0.05) | (id_columns["year"] == 0)
        firm_index = rng.choice(
            firm_count, is_move.sum(), p=relative_firm_sizes / relative_firm_sizes.sum()
        )[is_move.cumsum() - 1]
    elif network == "map":
        grid_side_length = int((5 * firm_count) ** 0.5)
        firm_count = grid_side_length**2
        home_cells = rng.integers(grid_side_length - 1, size=(worker_count, 2)).repeat(
            YEAR_COUNT, axis=0
        )
        firm_index = (home_cells + rng.integers(2, size=(row_count, 2))) @ [grid_side_length, 1]
    else:
        firm_index = {
            "random": rng.integers(firm_count, size=row_count),
            "chain": np.arange(row_count),
        }[network]
    id_columns["firm"] = firm_index % firm_count
    effect_sum = np.zeros(row_count)
    for group_ids in id_columns.values():
        effect_sum += rng.standard_normal(group_ids.max() + 1)[group_ids]
    x = 0.5 * effect_sum + rng.standard_normal(row_count)
    z = 0.5 * x + rng.standard_normal(row_count)
    data = {
        "y": x - 0.5 * z + effect_sum + rng.standard_normal(row_count),
        "x": x,
        "z": z,
        **id_columns,
    }
    if shuffle:
        row_order = rng.permutation(row_count)
        data = {name: values[row_order] for name, values in data.items()}
    return data


IRREGULAR_DESIGNS = {
    "controls": ("y ~ x + z", None),
    "uneven clusters": ("y ~ x + z", "state"),
    "state and year effects": ("y ~ x + z | state + year", None),
    "staggered starts": ("y ~ treated + z | unit + year", None),
    "staggered starts, uneven clusters": ("y ~ treated + z | unit + year", "state"),
    "a control of 50 levels": ("y ~ x + z + trade", None),
    "a date control": ("y ~ x + z + date", None),
    "30 treated rows": ("y ~ rare + z", None),
    "30 treated rows, effects, clusters": ("y ~ rare + z | unit + year", "unit"),
    "an instrument, effects, clusters": ("y ~ z | unit + year | x ~ q", "state"),
}
"""For each design on `make_irregular_data` data, its formula and its cluster variable."""


def make_irregular_data(n, seed=0):
    """Return `n` rows of a ten-year panel as a dict of arrays, for `IRREGULAR_DESIGNS`.

    The units belong to 40 states of very unequal size, and the error variance increases with |x|.
    """
    rng = np.random.default_rng(seed)
    unit, year = np.divmod(np.arange(n), YEAR_COUNT)
    relative_state_sizes = np.arange(1, 41) ** -1.2
    state = rng.choice(40, n, p=relative_state_sizes / relative_state_sizes.sum())[unit]
    z, q, x_noise, noise = rng.standard_normal((4, n))
    x, treated = 0.5 * z + q + x_noise, 1.0 * (year >= rng.integers(2, 14, n)[unit])
    noise = noise * (1 + 0.5 * np.abs(x)) + 0.3 * rng.standard_normal((40, YEAR_COUNT))[state, year]
    return {
        "y": x + z + treated + noise, "x": x, "z": z, "q": q, "treated": treated,
        "rare": 1.0 * (rng.permutation(n) < 30), "unit": unit, "year": year, "state": state,
        "trade": rng.choice([f"t{i}" for i in range(min(50, n // 20))], n),
        "g": rng.choice(list("abcd"), n),
        "date": np.datetime64("2020-01-01") + rng.integers(1000, size=n),
    }  # fmt: skip
