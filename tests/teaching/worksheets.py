"""Data and PDF checks that the worksheet's unit tests and browser tests share."""

import re

import numpy as np

import partialout as po


def build_yearly_data(row_count=40, y_scale=1.0, z_offset=2000):
    """Return columns y, x, z, u and w, in which y has a trend in z, the year by default."""
    rng = np.random.default_rng(row_count)
    time, u = rng.integers(0, 25, row_count), rng.normal(size=row_count)
    x = 0.3 * time + rng.normal(size=row_count)
    y = y_scale * (0.7 * time + 0.2 * x + u + rng.normal(size=row_count))
    return {"y": y, "x": x, "z": z_offset + time, "u": u, "w": rng.uniform(0.5, 3, row_count)}


def build_worked_examples():
    """Return worked examples whose worksheets have different lengths."""
    yearly_fit = po.fit("y ~ x + z", build_yearly_data(y_scale=1e4))
    return [
        po.fit("y ~ x + z", po.example("students")).steps(),
        *(yearly_fit.steps(rows=rows) for rows in (10, 20, 40)),
    ]


def assert_questions_are_unbroken(page_texts, last_marker):
    """Assert that no page is empty, and that each question's page has `last_marker` after it.

    `last_marker` is the text that the test has put at the end of each question's answer lines.
    """
    assert all(re.search(r"[A-Za-z]{3}", text) for text in page_texts)
    question_numbers = []
    for text in page_texts:
        tokens = re.findall(rf"(?m)^\s*(\d+)\.\s+[A-Z]|({last_marker})", text)
        assert [bool(marker) for _, marker in tokens] == [False, True] * (len(tokens) // 2), text
        question_numbers += [int(number) for number, _ in tokens if number]
    assert question_numbers == list(range(1, 12))
