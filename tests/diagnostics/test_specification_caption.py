"""Tests of the note on standard errors under a specification curve."""

import partialout as po


def test_curve_gives_each_estimator_without_listing_its_models():
    fit = po.fit("murder ~ hs_grad + urban + poverty + single + white", "example:statecrime")
    result = fit.specifications("all")
    assert set(result.table["vcov"]) == {"iid", "CR2"}
    caption = result.build_chart().caption
    assert "classical" in caption and "CR2" in caption
    assert "poverty + single" not in caption
